"""The first screen of a report: where a step's time goes, where the memory goes, and each problem."""

import textwrap
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from labkit.diagnose import lessons
from labkit.diagnose.findings import Evidence
from labkit.measure.records.run import total
from labkit.measure.tables import waiting
from labkit.measure.tables.memory import peaks
from labkit.measure.tables.rows import Finding, Process, ReadingStage
from labkit.text import counted, in_mib, when
from labkit.views import html
from labkit.views.blocks import Block
from labkit.views.labels import duration
from labkit.views.terminal import plain

MAX_STAGES = 4
BAR = 16
# The colours are those of the plots.
_WORKING, _FOR_DATA, _FOR_RANKS, _READING, _MEMORY = (
    "#6655BB",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
    "#009E73",
)


class Part(NamedTuple):
    name: str
    share: float
    colour: str
    remark: str = ""


class Breakdown(NamedTuple):
    title: str
    parts: list[Part]


def breakdowns(evidence: Evidence) -> list[Breakdown]:
    """Return those breakdowns that the run has the figures for."""
    found = (_step(evidence), _reading(evidence), _memory(evidence))
    return [breakdown for breakdown in found if breakdown and breakdown.parts]


def _step(evidence: Evidence) -> Breakdown | None:
    """Return the shares of a step. With several ranks they are means, so that they add up."""
    measures = evidence.summary.measures
    trace = evidence.trace
    pids = {epoch.pid for epoch in trace.main_epochs}
    paces = [waiting.pace(trace, [e for e in trace.main_epochs if e.pid == pid]) for pid in pids]
    shares = [pace.wait_share for pace in paces if pace]
    if not (shares and measures.step_s):
        return None
    for_data = sum(shares) / len(shares)
    parts = [Part("waiting for data", for_data, _FOR_DATA)]
    if timed := evidence.syncing:
        shares = list(map(timed.share, timed.meetings[0].calls))
        for_ranks = min(1 - for_data, sum(shares) / len(shares))
        parts.append(Part("waiting for other ranks", for_ranks, _FOR_RANKS))
    parts.append(Part("working", 1 - sum(part.share for part in parts), _WORKING))
    title = f"A step takes {duration(measures.step_s)}, at {measures.samples_per_s:,.0f} samples a second"
    return Breakdown(title + when(len(pids) > 1, f" (mean of {len(pids)} ranks)"), parts)


def _reading(evidence: Evidence) -> Breakdown | None:
    """Return the stages of reading for the main loader, if training waits for it."""
    loader = next(filter(evidence.is_main, evidence.loaders), None)
    pace = loader and evidence.job_pace(loader)
    effort = loader and evidence.effort(loader)
    if not (loader and pace and effort) or pace.wait_share < 0.05:
        return None
    stages = [stage for stage in evidence.of(loader, ReadingStage) if stage.share >= 0.03]
    parts = [Part(s.stage, s.share, _READING, s.where or "") for s in stages[:MAX_STAGES]]
    who = counted(loader.num_workers, "worker") if loader.num_workers else "no workers"
    return Breakdown(f"Reading a batch takes {duration(effort.alone_s)}, with {who}", parts)


def _memory(evidence: Evidence) -> Breakdown | None:
    """Return the job's memory by the role of its processes: PSS, or where that is missing USS."""
    measures = evidence.summary.measures
    present = [process for process in evidence.all(Process) if process.in_total]
    by_pss = measures.total_pss_mib is not None
    sizes = {}
    for role in ("rank", "worker", None):
        same = [
            p
            for p in present
            if p.role == role or (role is None and p.role not in ("rank", "worker"))
        ]
        name = counted(len(same), role) if role else "other processes"
        sizes[name] = sum((p.sizes.pss_mib if by_pss else p.sizes.uss_mib) or 0 for p in same)
    sizes["queued batches"] = sum(total(s).unmapped for s in evidence.trace.summary_samples)
    whole = sum(sizes.values())
    if not whole or not (by_pss or measures.total_uss_mib):
        return None
    parts = [
        Part(name, mib / whole, _MEMORY, in_mib(mib)) for name, mib in sizes.items() if mib >= 1
    ]
    title = f"The job takes {in_mib(whole)}" + when(not by_pss, " of private memory")
    if nodes := peaks(evidence.trace):
        limit = evidence.run.memory_limit()
        peak = max(node.taken for node in nodes)
        whose = "the fullest node's" if len(nodes) > 1 else "its"
        title += f"; {whose} peak was {peak / limit.mib:.0%} of {limit.name}"
    return Breakdown(title, parts)


def breakdown_block(found: list[Breakdown]) -> Block:
    """Return breakdowns as rows of bars."""
    width = max((len(part.name) for one in found for part in one.parts), default=0)
    lines = []
    for title, parts in found:
        lines.append(title)
        lines += [f"  {p.name:<{width}} {p.share:>4.0%}  {p.remark}".rstrip() for p in parts]
    return Block(
        "\n".join(lines), partial(html.part, "breakdowns", found), partial(_bars, found, width)
    )


def _bars(found: list[Breakdown], width: int) -> Group:
    rows: list[Text | Padding] = []
    for title, parts in found:
        grid = Table.grid(padding=(0, 1))
        grid.add_column(width=min(width, 26), no_wrap=True)
        grid.add_column(width=BAR, no_wrap=True)
        grid.add_column(width=4, justify="right")
        grid.add_column(overflow="fold")
        for part in parts:
            filled = round(BAR * part.share)
            bar = Text.assemble(("█" * filled, part.colour), ("·" * (BAR - filled), "dim"))
            grid.add_row(plain(part.name), bar, f"{part.share:.0%}", plain(part.remark))
        rows += [plain(title, "bold"), Padding(grid, (0, 0, 0, 2))]
    return Group(*rows)


def by_cost(findings: list[Finding], severity: str) -> list[Finding]:
    """Return the problems or the notes, the costliest first."""
    return sorted((f for f in findings if f.severity == severity), key=lambda f: -f.cost)


def finding_block(finding: Finding, in_page: bool) -> Block:
    """Return a finding as a block, with a link to its lesson in HTML."""
    heading = f"{finding.severity.upper()} {finding.code} at {finding.where}"
    lines = [finding.message, *(f"{label} {text}" for label, text in _labelled(finding))]
    text = "\n  ".join([heading, *lines])
    if finding.details:
        text += f"\n\n{textwrap.indent(finding.details, '  ')}"

    def in_terminal() -> Group:
        body = [
            Text.assemble((label, "bold"), plain(f" {text}")) for label, text in _labelled(finding)
        ]
        details = [plain(f"\n{finding.details}", "dim")] if finding.details else []
        style = "bold red" if finding.severity == "problem" else "bold yellow"
        inside = Group(plain(finding.message), *body, *details)
        return Group(plain(heading, style), Padding(inside, (0, 0, 0, 2), expand=False))

    def in_html() -> str:
        return html.part("finding", finding, lessons.about(finding.lesson, in_page))

    return Block(text, in_html, in_terminal)


def _labelled(finding: Finding) -> Iterator[tuple[str, str]]:
    if finding.gain and finding.severity == "problem":
        yield "Gain:", f"{finding.gain}."
    yield "Fix:", f"{finding.fix} (lesson {finding.lesson})"
