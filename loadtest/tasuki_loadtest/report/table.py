"""Results on a terminal."""

from rich import box
from rich.table import Table

from tasuki.terminal import plain_console
from tasuki_loadtest.report.rows import SPREAD, rows_of
from tasuki_loadtest.results import Comparison, Results

UNLIMITED = 1000  # columns, when the output is a file


def print_results(results: Results) -> None:
    console = plain_console()
    if not console.is_terminal:
        console.width = UNLIMITED
    for workload in results.workloads:
        for comparison in results.comparisons(workload):
            console.print(f"\n{comparison.title}", style="bold")
            console.print(_table(comparison))
        for server, trials in results.by_server(workload).items() if results.method.sweep else ():
            tried = sorted(trials, key=lambda trial: trial.load.rate or 0)
            shares = (f"{x.load.rate:.3g}/s {x.share_met:.0%}{'*' * x.cut_short}" for x in tried)
            console.print(f"  {server}: {', '.join(shares)}")
    if any(trial.cut_short for trial in results.trials):
        console.print("  * ended as soon as it could no longer pass")
    console.print(f"\nThe objective: {results.method.objective}. Seed {results.method.seed}.")
    for warning in results.warnings():
        console.print(f"Warning: {warning}", style="yellow")
    if results.verdict:
        console.print(f"\n{results.verdict}", style="bold")


def _table(comparison: Comparison) -> Table:
    names = [trial.server for trial in comparison.trials]
    table = Table(SPREAD, box=box.SIMPLE_HEAD, show_edge=False)
    for heading in names + [f"lead of {names[0]}"] * (len(names) > 1):
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows_of(comparison):
        table.add_row(row.label, *row.cells, *[row.lead] * (len(names) > 1))
    return table
