"""Whether to compute a prompt here or to ask a prefill worker, from measured times."""

from tasuki.scheduling.sequence import Outlook


def prefers_remote(outlook: Outlook, handoff_s: float) -> bool:
    """`handoff_s` is what a handoff has lately added to the prefill worker's own time."""
    local_work_s = outlook.local_queue_s + outlook.compute_s
    if local_work_s <= outlook.step_s:  # it fits in the slack of one step
        return False
    # Here it would get only half of each step, since there are streams now or may be soon.
    return outlook.remote_queue_s + outlook.compute_s + handoff_s < 2 * local_work_s
