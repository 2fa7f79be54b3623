"""How long work takes on this worker, learned from its own steps."""

from dataclasses import dataclass

GUESS_COST = 1.5  # in prompt tokens, which have no logits and are not sampled


def smoothed(average: float, sample: float) -> float:
    """Follows a change within a few samples, but not one that is a freak."""
    return average + 0.2 * (min(sample, 4 * average) - average)


@dataclass
class Pace:
    step_s: float  # a step in which every sequence has one token
    token_s: float  # what a prompt token at position 0 adds to a step
    doubling_position: float  # where attention has made a token twice as costly

    @property
    def slack(self) -> float:
        """The prompt work that may join a step of running streams: enough to double its time."""
        return self.step_s / self.token_s

    def work(self, start: int, end: int) -> float:
        """The cost of these positions, in tokens at position 0."""
        return (end - start) * (1 + (start + end) / 2 / self.doubling_position)

    def seconds(self, start: int, end: int) -> float:
        return self.work(start, end) * self.token_s

    def guess_s(self, position: int) -> float:
        """What a row for a guess adds to a step."""
        return GUESS_COST * self.seconds(position, position + 1)

    def record_guessing(self, positions: list[int], seconds: float) -> None:
        """Such a step only bounds what it would have taken with no guesses."""
        least_s = max(seconds - sum(map(self.guess_s, positions)), seconds / 4)
        self.step_s = smoothed(self.step_s, min(max(self.step_s, least_s), seconds))

    def tokens_within(self, work: float, start: int) -> int:
        return int(work / (1 + start / self.doubling_position))

    def record(self, spans: list[tuple[int, int]], seconds: float, smallest_chunk: int) -> None:
        prompts = [(start, end) for start, end in spans if end - start > 1]
        work = sum(self.work(*span) for span in prompts)
        if not prompts:
            self.step_s = smoothed(self.step_s, seconds)
        elif work >= smallest_chunk:  # fewer tokens hide in the time that the weights take to read
            self.token_s = smoothed(self.token_s, added_time(seconds, self.step_s) / work)


def added_time(seconds: float, step_s: float) -> float:
    """What prompts added to a step. It is never nothing, however stale `step_s` may be."""
    return max(seconds - step_s, seconds / 4)
