"""The README's chart, from the JSON of the race in docs/performance.md."""

import json
import math
from html import escape
from pathlib import Path

import typer

COLOURS = "#2a7fd4", "#e69f00", "#009e73"
WIDTH, LEFT, RIGHT, BAR, GAP = 760, 250, 70, 13, 12

# A label, a workload, and the way to a figure. Only for the first three is more better.
ROWS = [
    ("mixed: requests/s within the objective", "mixed", None),
    ("chat: requests/s within the objective", "chat", None),
    ("16 streams: tokens/s", "batch", ["tokens_per_s"]),
    ("one user: first token, ms", "single", ["ttft_ms", "p50"]),
    ("one user: ms a token", "single", ["tpot_ms", "p50"]),
    ("long, cached: first token, ms", "long", ["ttft_ms_by_kind", "cached", "p50"]),
    ("beside a document: p99 gap, ms", "stall", ["gap_ms", "p99"]),
    ("that document's first token, ms", "stall", ["ttft_ms", "p50"]),
]


def figure(runs: list[dict], server: str, workload: str, path: list[str] | None) -> float:
    if path is None:
        return next(x["highest_rates"] for x in runs if x["highest_rates"])[workload][server]
    trials = (trial for run in runs for trial in run["trials"])
    value = next(x for x in trials if (x["server"], x["workload"]) == (server, workload))
    for key in path:
        value = value[key]
    return value


def main(files: list[Path]) -> None:
    runs = [json.loads(file.read_text()) for file in files]
    servers, marks, y = list(runs[0]["servers"]), [], 34
    for number, server in enumerate(servers):
        x = LEFT + 110 * number
        marks.append(f'<rect x="{x}" y="12" width="11" height="11" fill="{COLOURS[number]}"/>')
        marks.append(f'<text x="{x + 16}" y="22">{escape(server)}</text>')
    for row, (label, workload, path) in enumerate(ROWS):
        if heading := {0: "More is better", 3: "Less is better"}.get(row):
            marks.append(f'<text x="12" y="{y + 10}" font-weight="bold">{heading}</text>')
            y += 18
        values = [figure(runs, server, workload, path) for server in servers]
        marks.append(f'<text x="12" y="{y + BAR * len(values) / 2 + 4}">{escape(label)}</text>')
        for colour, value in zip(COLOURS, values, strict=False):
            length = (WIDTH - LEFT - RIGHT) * value / max(values)
            shown = f"{value:,.{max(0, 1 - math.floor(math.log10(value or 1)))}f}"
            size = f'width="{length:.1f}" height="{BAR - 2}"'
            marks.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{colour}"/>')
            marks.append(f'<text x="{LEFT + length + 5:.1f}" y="{y + 10}">{shown}</text>')
            y += BAR
        y += GAP
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" {style}>')
    print('<rect width="100%" height="100%" fill="#fff"/>', *marks, "</svg>", sep="\n")


if __name__ == "__main__":
    typer.run(main)
