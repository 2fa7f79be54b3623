"""Reasons not to trust a trial's figures."""

from collections.abc import Iterator

import numpy as np

from tasuki_loadtest.figures import Trial, first_token_ms, tokens_out

BUSY_SHARE = 0.8
TOLERATED_LAG_MS = 10
TEMPLATE_TOKENS = 128  # a hit of up to this many may be the chat template


def doubts(trial: Trial) -> Iterator[str]:
    yield from _about_the_client(trial)
    fixed = [reply for reply in trial.answered if reply.call.ignore_eos]
    if short := sum(0 < (x.completion_tokens or 0) < x.call.max_tokens for x in fixed):
        yield f"{short} answers were shorter than asked: does the server honour ignore_eos?"
    if any(reply.completion_tokens is None for reply in trial.answered):
        yield "the server sent no usage, so each event is counted as one token"
    elif sum(map(tokens_out, trial.answered)) > 1.5 * sum(len(x.arrivals) for x in trial.answered):
        yield "many events carried several tokens, so gaps are between events"
    if any((x.cached_tokens or 0) > x.call.reusable + TEMPLATE_TOKENS for x in fixed):
        yield "the server had cached prompts that should be new: has it seen this work before?"
    for played in trial.rounds:
        last = max(reply.sent + first_token_ms(reply) / 1000 for reply in played.replies)
        if any(bystander.ended < last for bystander in played.bystanders):
            yield "a stream ended before the document's first token, so some gaps are missing"
            break


def _about_the_client(trial: Trial) -> Iterator[str]:
    busy = max(played.busy for played in trial.rounds)
    lags = [lag * 1000 for played in trial.rounds for lag in played.lags]
    lag_ms = float(np.percentile(lags or [0], 95))
    if busy > BUSY_SHARE:
        yield f"the client was the bottleneck: it used {busy:.0%} of a core"
    elif lag_ms > max(TOLERATED_LAG_MS, float(np.median(trial.samples["gap"] or [0]))):
        yield f"the client was the bottleneck: it woke {lag_ms:.0f} ms late (p95)"
