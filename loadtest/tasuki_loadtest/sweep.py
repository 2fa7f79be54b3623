"""The search for the highest rate at which enough requests meet the objective. No I/O."""

from collections.abc import Sequence

from tasuki_loadtest.figures import Trial

RESOLUTION = 1.1  # the search ends when a pass and a failure are this close
LOWEST, HIGHEST = 1 / 32, 1024  # times its first rate, beyond which it gives up


def next_rate(trials: Sequence[Trial], first: float) -> float | None:
    """Doubles or halves until it has seen both outcomes, and then bisects."""
    passed = [trial.load.rate or 0 for trial in trials if trial.passed]
    failed = [trial.load.rate or 0 for trial in trials if not trial.passed]
    if passed and failed:
        low, high = max(passed), min(failed)
        return (low * high) ** 0.5 if high > low * RESOLUTION else None
    if passed:
        return 2 * max(passed) if max(passed) < first * HIGHEST else None
    if failed:
        return min(failed) / 2 if min(failed) > first * LOWEST else None
    return first


def best_trial(trials: Sequence[Trial]) -> Trial:
    """The highest rate that passed, or else the lowest that was tried."""
    by_rate = sorted(trials, key=lambda trial: trial.load.rate or 0)
    return next((trial for trial in reversed(by_rate) if trial.passed), by_rate[0])


def highest_rate(trials: Sequence[Trial]) -> float:
    best = best_trial(trials)
    return (best.load.rate or 0) if best.passed else 0
