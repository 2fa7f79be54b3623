"""All that a run has measured."""

from dataclasses import dataclass, field

from tasuki_loadtest.doubts import doubts
from tasuki_loadtest.figures import Trial
from tasuki_loadtest.options import Load, Method
from tasuki_loadtest.sweep import best_trial, highest_rate


@dataclass(frozen=True)
class Comparison:
    """Trials that belong side by side, one for each server."""

    title: str
    trials: list[Trial]
    highest_rates: list[float] | None = None  # from a sweep


@dataclass
class Results:
    method: Method
    servers: dict[str, str] = field(default_factory=dict)  # the model of each
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    verdict: str | None = None

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(trial.workload for trial in self.trials))

    def by_server(self, workload: str) -> dict[str, list[Trial]]:
        trials = [trial for trial in self.trials if trial.workload == workload]
        grouped = {name: [x for x in trials if x.server == name] for name in self.servers}
        return {name: group for name, group in grouped.items() if group}

    def at(self, workload: str, load: Load) -> list[Trial]:
        groups = self.by_server(workload).values()
        return [trial for group in groups for trial in group if trial.load == load]

    def comparisons(self, workload: str) -> list[Comparison]:
        groups = list(self.by_server(workload).values())
        if self.method.sweep:
            title = f"{workload}, each at its highest rate"
            return [Comparison(title, [*map(best_trial, groups)], [*map(highest_rate, groups)])]
        loads = dict.fromkeys(trial.load for group in groups for trial in group)
        return [Comparison(f"{workload}, {load}", self.at(workload, load)) for load in loads]

    def warnings(self) -> list[str]:
        warnings = list(self.notes)
        for workload in self.workloads if self.method.sweep else ():
            warnings += [
                f"{server}, {workload}: no rate failed, so its highest is only the last one tried"
                for server, trials in self.by_server(workload).items()
                if all(trial.passed for trial in trials)
            ]
        for trial in self.trials:
            failures = [f"{count} failed: {why}" for why, count in trial.failures.most_common(3)]
            where = f"{trial.server}, {trial.workload}, {trial.load}"
            warnings += [f"{where}: {each}" for each in (*failures, *doubts(trial))]
        return warnings
