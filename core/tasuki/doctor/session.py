"""One run of the doctor, on a terminal or as JSON."""

import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import msgspec
from rich.table import Table
from rich.text import Text

from tasuki.doctor.bundle import censor, circumstances
from tasuki.doctor.examination import Examination
from tasuki.doctor.findings import Finding, Verdict
from tasuki.doctor.messages import Setup
from tasuki.doctor.probe import Probe
from tasuki.terminal import counted, plain_console, printable

MARKS = {
    Verdict.OK: Text("ok", "green"),
    Verdict.ABSENT: Text("-", "dim"),
    Verdict.SKIPPED: Text("skip", "dim"),
    Verdict.WARNING: Text("warn", "bold yellow"),
    Verdict.FAILED: Text("FAIL", "bold red"),
}
MARK_WIDTH, CHECK_WIDTH = 4, 13


def run(setup: Setup, timeout_s: float, as_json: bool) -> bool:
    """Returns whether nothing failed."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the cursor must be given back
    hide = censor(setup.cluster)
    shown = replace(setup, model=hide(setup.model))
    with closing(Probe(timeout_s)) as probe, closing(Probe(timeout_s)) as peer:
        coming = Examination(setup, probe, peer).findings()
        censored = (replace(each, detail=hide(each.detail)) for each in coming)
        findings = _print_bundle(shown, censored) if as_json else _print_rows(shown, censored)
    return all(finding.verdict is not Verdict.FAILED for finding in findings)


def _print_bundle(setup: Setup, coming: Iterable[Finding]) -> list[Finding]:
    bundle, findings = circumstances(setup), list(coming)
    print(msgspec.json.format(msgspec.json.encode(bundle | {"findings": findings})).decode())
    return findings


def _print_rows(setup: Setup, coming: Iterator[Finding]) -> list[Finding]:
    console, findings = plain_console(), []
    console.print(f"Checking {printable(setup.model)} on this machine\n", style="bold")
    with console.status(Text("checking", "dim")):
        for finding in coming:
            console.print(_row(finding))
            findings.append(finding)
    console.print("", _conclusion(findings), sep="\n")
    return findings


def _row(finding: Finding) -> Table:
    row = Table.grid(padding=(0, 2))
    row.add_column(min_width=MARK_WIDTH, no_wrap=True)
    row.add_column(min_width=CHECK_WIDTH, no_wrap=True)
    row.add_column(overflow="fold")
    row.add_row(MARKS[finding.verdict], printable(finding.check), printable(finding.detail))
    if finding.remedy:
        row.add_row("", "", Text(f"> {finding.remedy}", "cyan"))
    return row


def _conclusion(findings: list[Finding]) -> Text:
    counts = Counter(finding.verdict for finding in findings)
    warnings = counted(counts[Verdict.WARNING], "warning")
    also = f", with {warnings}." if counts[Verdict.WARNING] else "."
    if failed := counts[Verdict.FAILED]:
        return Text(f"{counted(failed, 'check')} failed{also}", "bold red")
    return Text(f"Ready to serve{also}", "bold green")
