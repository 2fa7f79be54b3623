"""Where the workers would run."""

from tasuki.doctor.findings import remedied
from tasuki.doctor.messages import Setup
from tasuki.launcher.placement import Places, choose_workers


def place(setup: Setup) -> Places:
    with remedied("Change those options. GPUs are numbered from 0, within CUDA_VISIBLE_DEVICES."):
        return choose_workers(setup.wishes, setup.engine)
