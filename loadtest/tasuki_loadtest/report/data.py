"""Results as JSON."""

from typing import Any

import msgspec

from tasuki_loadtest.clients.interface import Reply
from tasuki_loadtest.figures import Trial, first_token_ms, gaps_ms, miss, percentiles, tokens_out
from tasuki_loadtest.results import Results
from tasuki_loadtest.sweep import highest_rate


def as_json(results: Results) -> bytes:
    rates = {
        workload: {name: highest_rate(x) for name, x in results.by_server(workload).items()}
        for workload in results.workloads
    }
    content = {
        "seed": results.method.seed,
        "objective": results.method.objective,
        "servers": results.servers,
        "highest_rates": rates if results.method.sweep else None,
        "verdict": results.verdict,
        "warnings": results.warnings(),
        "trials": list(map(_trial, results.trials)),
    }
    return msgspec.json.encode(content) + b"\n"


def _trial(trial: Trial) -> dict[str, Any]:
    return {
        "server": trial.server,
        "workload": trial.workload,
        "rate": trial.load.rate,
        "concurrency": trial.load.concurrency,
        **{f"{name}_ms": percentiles(samples) for name, samples in trial.samples.items()},
        "ttft_ms_by_kind": {kind: percentiles(x) for kind, x in trial.first_tokens_by_kind.items()},
        "tokens_per_s": trial.tokens_per_s,
        "requests_per_s": trial.requests_per_s,
        "goodput": trial.goodput,
        "share_met": trial.share_met,
        "cache_hit_rate": trial.cache_hit_rate,
        "misses": trial.misses,
        "failures": trial.failures,
        "cut_short": trial.cut_short,
        "requests": [
            _request(reply) | {"round": number, "missed": miss(reply, trial.objective)}
            for number, played in enumerate(trial.rounds)
            for reply in played.replies
        ],
    }


def _request(reply: Reply) -> dict[str, Any]:
    return {
        "sent_s": round(reply.sent, 4),
        "prompt_tokens": reply.prompt_tokens or len(reply.call.tokens),
        "cached_tokens": reply.cached_tokens,
        "completion_tokens": tokens_out(reply),
        "ttft_ms": round(first_token_ms(reply), 2) if reply.arrivals or not reply.failure else None,
        "gaps_ms": [round(gap, 2) for gap in gaps_ms(reply)],
        "failure": reply.failure,
    }
