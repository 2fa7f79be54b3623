"""Whether to compute a prompt here or to ask a prefill worker, from measured times."""

from tasuki.scheduling.sequence import Outlook


def prefers_remote(outlook: Outlook, handoff_s: float) -> bool:
    """`handoff_s` is what a handoff has lately added to the prefill worker's own time."""
    local_work_s = outlook.local_queue_s + outlook.compute_s
    if local_work_s <= outlook.slack_s:
        return False
    # Here it gets only the slack of each step, since there are streams now or may be soon.
    local_s = local_work_s * (1 + outlook.step_s / outlook.slack_s)
    return outlook.remote_queue_s + outlook.compute_s + handoff_s < local_s
