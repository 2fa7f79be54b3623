"""From the user's options to workloads. Files are read here, before anything is sent."""

from functools import partial

from tasuki.errors import StartupError
from tasuki_loadtest.options import WorkChoice
from tasuki_loadtest.work.named import ALONE, NAMED, alike
from tasuki_loadtest.work.own_prompts import prompts_workload
from tasuki_loadtest.work.traces import trace_workload
from tasuki_loadtest.work.workload import Workload

USUAL = "mixed"


def choose_workloads(choice: WorkChoice) -> list[Workload]:
    names = list(NAMED) if "all" in choice.names else choice.names
    if unknown := [name for name in names if name not in NAMED]:
        raise StartupError(f"there is no workload {unknown[0]!r}: use {', '.join(NAMED)} or all")
    chosen = [NAMED[name] for name in dict.fromkeys(names)]
    if choice.lengths:
        name = "{} in, {} out".format(*choice.lengths)
        chosen.append(Workload(name, partial(alike, *choice.lengths), ALONE, requests=12))
    if choice.prompts:
        chosen.append(prompts_workload(choice.prompts))
    if choice.trace:
        chosen.append(trace_workload(choice.trace, choice.speed))
    return chosen or [NAMED[USUAL]]
