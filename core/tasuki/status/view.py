"""A snapshot, laid out for 80 columns. What is wrong comes first, since a long screen is cut."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tasuki.status.concerns import Concern, find_concerns, stalled, why_not_serving
from tasuki.status.snapshot import Latency, Percentiles, Snapshot, Worker
from tasuki.terminal import counted, printable

MOST_CONCERNS = 12
LABEL_WIDTH = 11
COUNT_COLUMNS = "run", "wait", "held", "cached", "pages", "last step"


def draw(url: str, snapshot: Snapshot) -> RenderableType:
    concerns = find_concerns(snapshot)
    parts = [_headline(url, snapshot, concerns), *_concerns(concerns), _facts(snapshot)]
    models = sorted({worker.model for worker in snapshot.workers})
    for model in models:
        table = _workers([worker for worker in snapshot.workers if worker.model == model])
        parts.append(Group(Text(printable(model), "bold"), table) if len(models) > 1 else table)
    return Group(*(each for part in parts for each in (part, "")))


def _headline(url: str, snapshot: Snapshot, concerns: list[Concern]) -> RenderableType:
    if not snapshot.can_serve:
        verdict = f"cannot serve: {why_not_serving(snapshot)}", "bold red"
    elif concerns or _redis_is_down(snapshot):
        verdict = "is serving, but needs a look", "bold yellow"
    else:
        verdict = "is serving", "bold green"
    return Text.assemble(printable(url), " ", verdict)


def _concerns(concerns: list[Concern]) -> Iterator[Table]:
    rows = [(Text(each.label, "yellow"), each.text) for each in concerns[:MOST_CONCERNS]]
    if left := concerns[MOST_CONCERNS:]:
        rows.append((Text(), f"and {len(left):,} more: see --json"))
    if rows:
        yield _labelled(rows)


def _facts(snapshot: Snapshot) -> Table:
    latency, kinds = snapshot.latency, Counter(worker.role for worker in snapshot.workers)
    kinds += Counter(silent=len(snapshot.silent_workers), refused=len(snapshot.refused_workers))
    facts = [("model", f"{x.id}, context of {x.max_model_len:,} tokens") for x in snapshot.models]
    facts += [
        ("workers", _tally(kinds) or "none"),
        ("links", _links(snapshot)),
        ("first token", _percentiles(latency.first_token_ms, "request", latency)),
        ("token gap", _percentiles(latency.token_gap_ms, "gap", latency)),
    ]
    rows = [(Text(label, "dim"), value) for label, value in facts]
    if _redis_is_down(snapshot):
        rows.append((Text("redis", "yellow"), f"down, so routing is by load: {snapshot.redis}"))
    else:
        rows.append((Text("redis", "dim"), snapshot.redis or "none, so routing is by load"))
    return _labelled(rows)


def _labelled(rows: list[tuple[Text, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=LABEL_WIDTH, no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(label, Text(printable(value)))
    return table


def _workers(workers: list[Worker]) -> Table:
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="dim")
    table.add_column("worker", overflow="fold")  # the only one that gives way
    table.add_column("role", no_wrap=True, max_width=8)
    table.add_column("device", no_wrap=True, max_width=8)
    for name in COUNT_COLUMNS:
        table.add_column(name, justify="right", no_wrap=True)
    for it in workers:
        names = it.id + (" (draining)" if it.draining else ""), it.role, it.device
        counts = it.running, it.waiting, it.pages_in_use, it.pages_cached, it.pages_total
        table.add_row(
            *(Text(printable(name)) for name in names),
            *map(str, counts),
            _age(it.last_step_s),
            style="yellow" if it.draining or stalled(it) else None,
        )
    return table


def _redis_is_down(snapshot: Snapshot) -> bool:
    return snapshot.redis not in (None, "ok")


def _links(snapshot: Snapshot) -> str:
    links = [link for worker in snapshot.workers for link in worker.links]
    kinds = _tally(Counter(f"by {x.transport}" if x.transport else "down" for x in links))
    failures = sum(link.failures for link in links)
    return (kinds or "none") + (f"; {counted(failures, 'failed transfer')}" if failures else "")


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


def _percentiles(times: Percentiles, noun: str, latency: Latency) -> str:
    window = f"in the last {latency.window_s:g} s"
    if times.p50 is None or times.p99 is None:
        return f"none {window}"
    return f"p50 {_ms(times.p50)}, p99 {_ms(times.p99)} ({counted(times.count, noun)} {window})"


def _ms(ms: float) -> str:
    return f"{ms:,.1f} ms" if ms < 100 else f"{ms:,.0f} ms"


def _age(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    for unit, length in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit} ago"
    return f"{seconds:.{int(seconds < 10)}f}s ago"
