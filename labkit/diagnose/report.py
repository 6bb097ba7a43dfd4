"""The report on a run, or on two runs as before and after: text, notebook HTML, or one file."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import TextIO

import pandas as pd

from labkit import plot
from labkit.diagnose import glance, lessons, verdict
from labkit.diagnose.diagnosis import CHECKS, diagnose
from labkit.errors import AlreadyExists, InvalidValue
from labkit.lab import overview
from labkit.lab.load import load
from labkit.lab.results import Results
from labkit.measure.host.files import StrPath, to_write, write_text
from labkit.measure.tables.memory import peaks
from labkit.measure.tables.rows import Finding
from labkit.plot import embedding
from labkit.text import counted, in_mib, listed, when
from labkit.views import html, terminal
from labkit.views.blocks import Block, Shown, as_html, as_text, block, folded, small_print, table
from labkit.views.labels import describe, number

_TONES = {"fixed": "good", "note": "note", "unknown": "quiet", "still": "problem", "new": "problem"}
_FIGURES = {
    "ranks": "Ranks",
    "num_workers": "Workers per rank",
    "start_method_used": "Workers started by",
    "first_batch_s": "Wait for the first batch (s)",
    "later_first_batch_s": "The same in later epochs (s)",
    "worker_uss_mib": "Private memory per worker (MiB)",
    "total_pss_mib": "Memory of the job (MiB)",
    "total_uss_mib": "Private memory of the job (MiB)",
    "queued_mib": "Queued batches (MiB)",
    "peak_mib": "Peak memory of the job (MiB)",
    "samples_per_s": "Samples read per second",
    "wait_share": "Time spent waiting for data",
    "sync_share": "Time spent waiting for other ranks",
}
_GPU_FIGURES = {
    "cuda_processes": "Processes on the GPUs",
    "gpu_mib": "GPU memory (MiB)",
    "gpu_busy_share": "Time the GPU was busy",
}


def report(*given: Results | StrPath) -> "Report":
    """Return a report on results or run folders. Two runs are shown as before and after.

    Of several runs of a watched script, the latest are compared, unless they are a series over
    `num_workers`.
    """
    parts = [part if isinstance(part, Results) else load(part) for part in given]
    folders = [part for part in given if not isinstance(part, Results)]
    if len(folders) == len(given) > 1:
        merged = load(folders)
        if len(merged) < sum(map(len, parts)):  # The folders are nodes of one job.
            parts = [merged]
    runs = sum(parts, Results())
    if len(runs) > 2 and all(run.watched for run in runs.runs):
        if len(parts) == 2 and all(parts):
            choice = f"Of {len(parts[0])} and {len(parts[1])} runs, the latest of each is compared."
            return Report(parts[0][-1] + parts[1][-1], choice)
        series = runs.summary["num_workers"].nunique() > 2
        if len(parts) == 1 and not series and not {"source", "host"} & {*runs.varying()}:
            return Report(runs[-2] + runs[-1], f"Of {len(runs)} runs, the latest two are compared.")
    return Report(runs)


class Report(Shown):
    def __init__(self, results: Results, choice: str = "") -> None:
        """`choice` says which runs were left out, if any were."""
        if not len(results):
            raise InvalidValue("There is nothing to report on. Give results or a run folder.")
        self.results = results
        self.choice = choice
        self.latest = results[-1]
        self._diagnoses = [diagnose(tables) for tables in results._runs]
        self._diagnosis = self._diagnoses[-1]

    def findings(self) -> list[Finding]:
        """Return the findings of every run."""
        return [finding for run in self._diagnoses if run for finding in run.found]

    def unchecked(self) -> dict[str, str]:
        """Return the findings that the last run could not show, each with the reason."""
        if self._diagnosis is None:
            return dict.fromkeys(CHECKS, "a summary holds no evidence")
        return self._diagnosis.unchecked()

    def save(self, file: StrPath) -> None:
        """Write one HTML file that needs nothing else, pictures included."""
        path = to_write(file)
        if path.exists() and b"<title>labkit report" not in path.read_bytes()[:200]:
            raise AlreadyExists(f"{file} exists and is not a labkit report. Give another name.")
        found = self.findings() if len(self.results) > 2 else self.latest.rows(Finding)
        taught = {finding.lesson: lessons.about(finding.lesson, in_page=True) for finding in found}
        write_text(
            path, html.render("page", body=as_html(self._blocks(in_page=True)), lessons=taught)
        )

    def show(self, stream: TextIO, everything: bool = False) -> None:
        """Print the report. In a terminal its details are folded away, unless `everything` is asked for."""
        terminal.show(self._blocks(brief=stream.isatty() and not everything), stream)

    def _blocks(self, in_page: bool = False, brief: bool = False) -> Iterator[Block]:
        """Yield the report's parts. A saved page has its pictures unfolded, and links within itself."""
        if len(self.results) > 2:
            yield from _many_runs(self.results, in_page)
            return
        yield from self._first_screen(in_page)
        notes = glance.by_cost(self.latest.rows(Finding), "note")
        if brief:
            yield self._in_brief(notes)
            return
        if notes:
            title = (
                f"{counted(len(notes), 'note')}, which may be fine: {listed(n.code for n in notes)}"
            )
            yield folded(title, [glance.finding_block(note, in_page) for note in notes])
        if len(self.results) == 1:
            yield folded("All figures", [table(self._figures(), header=False)])
        if self.latest.epochs.empty:
            yield Block(overview.tree(self.latest), str)  # HTML has it among the pictures.
        yield folded(self._checks_in_brief(), [small_print(self._coverage(), "quiet")])
        titles = ["Before: ", "After: "] if len(self.results) == 2 else [""]
        for title, run in zip(titles, self.results, strict=True):
            yield Block("", functools.partial(_processes_and_pictures, title, run, in_page))

    def _first_screen(self, in_page: bool) -> Iterator[Block]:
        """Yield the verdict, where time and memory go, and the problems in order of what they cost."""
        heading = block("heading", self._heading(), "plain")
        yield heading._replace(terminal=lambda: terminal.plain(heading.text, "bold"))
        if not self._stopped_as_asked():
            yield from overview.errors(self.latest)
        for change in self._changes():
            yield block("notice", change.text, _TONES[change.kind])
        if len(self.results) == 2:
            yield table(self._figures(), header=True)
        elif self._diagnosis:
            yield glance.breakdown_block(glance.breakdowns(self._diagnosis.evidence))
        for problem in glance.by_cost(self.latest.rows(Finding), "problem"):
            yield glance.finding_block(problem, in_page)
        if self._diagnosis and self.latest.runs[0].watched:
            yield block("notice", verdict.next_step(self._diagnosis), "info")
        yield small_print([*filter(None, self._remarks()), *self._notes()], "quiet")

    def _checks_in_brief(self) -> str:
        found = set(self.latest.findings["code"])
        unchecked = self.unchecked().keys() - found
        passed = len(CHECKS) - len(found) - len(unchecked)
        return f"{counted(passed, 'check')} found nothing; {len(unchecked)} did not apply or lacked evidence"

    def _in_brief(self, notes: list[Finding]) -> Block:
        """Return one line for each note and one for the checks, in place of all the details."""
        lines = [f"Note: {note.code} at {note.where}." for note in notes]
        text = "\n".join([*lines, f"{self._checks_in_brief()}. --all shows everything."])
        return Block(text, str, lambda: terminal.plain(text, "dim"))

    def _heading(self) -> str:
        """Return the first line: the run's name, the verdict, and how the run ended."""
        row = self.latest.summary.iloc[0]
        name = describe(row, ["command"]) or describe(row, ["label"]) or "Experiment"
        name += when(len(self.results) == 2, ", after the change")
        if self._stopped_as_asked() or row["status"] == "running":
            ending = ""
        elif row["status"] != "ok":
            ending = f" Status: {row['status']}."
        elif self._diagnosis and not self._diagnosis.evidence.trace.finished:
            ending = " The exit code was 0."
        else:
            ending = " It ran to its end."
        return f"{name}: {_answer(self.latest)}.{ending}"

    def _stopped_as_asked(self) -> bool:
        return self._diagnosis is not None and verdict.stopped_as_asked(self._diagnosis.evidence)

    def _remarks(self) -> Iterator[str]:
        """Yield which runs and which loader the figures are of, and the peak beside its limit."""
        yield self.choice
        commands = self.results.summary["command"].dropna().unique()
        if len(commands) > 1:
            yield f"The commands differ: the first run was {commands[0]}."
        if self._diagnosis is None:
            return
        evidence = self._diagnosis.evidence
        if evidence.run.watched and len(evidence.loaders) > 1:
            for loader in evidence.loaders:
                if evidence.is_main(loader) and loader.where:
                    yield f"Times and workers are those of the loader at {loader.where}."
        nodes = peaks(evidence.trace)
        if nodes and evidence.run.meta.get("memory_limit"):
            peak = max(node.taken for node in nodes)
            limit = evidence.run.memory_limit()
            whose = "The fullest node's" if len(nodes) > 1 else "The"
            yield f"{whose} peak of {in_mib(peak)} is {peak / limit.mib:.0%} of {limit.name}."

    def _notes(self) -> list[str]:
        notes = (note for run in self.results for note in run.notes)  # Two runs are no repeats.
        mixed = self.results.summary["recorded"].nunique() > 1
        warning = ["Only one run is a recording, so do not compare their times."] if mixed else []
        return [*warning, *dict.fromkeys(notes)]

    def _figures(self) -> pd.DataFrame:
        """Return the main figures as text, with a column for each run."""
        summary = self.results.summary
        names = _FIGURES | (_GPU_FIGURES if summary["cuda_processes"].gt(0).any() else {})
        total_column = self.results.nearest_figure("total_pss_mib")  # By USS where there is no PSS.
        wanted = [name for name in names if name == total_column or not name.startswith("total_")]
        # Transposed, there is a row for each figure that some run has.
        table = summary[wanted].astype(object).T.dropna(how="all")
        table.columns = pd.Index(["before", "after"][: len(summary)])
        shares = table.index.str.endswith("_share")
        table[shares] = table[shares].map("{:.0%}".format, na_action="ignore")
        return table.map(number).rename(index=names)

    def _changes(self) -> list[verdict.Change]:
        both = [diagnosis for diagnosis in self._diagnoses if diagnosis]
        return verdict.changes(*both) if len(both) == 2 else []

    def _coverage(self) -> list[str]:
        """Return lines on which checks found nothing, and on which could not be made."""
        found = set(self.latest.findings["code"])
        found.update(*(change.codes for change in self._changes() if change.kind == "unknown"))
        unchecked = self.unchecked()
        reasons: defaultdict[str, list[str]] = defaultdict(list)
        for code, reason in unchecked.items():
            reasons[reason] += [] if code in found else [code]
        clean = [code for code in CHECKS if code not in unchecked and code not in found]
        if not clean and len(reasons) == 1:
            (why,) = reasons
            if found:
                return [f"Not checked ({why}): any other finding."]
            return [f"Nothing was checked: {why}."]
        lines = [
            f"Not checked ({why}): {', '.join(codes)}." for why, codes in reasons.items() if codes
        ]
        if (self.latest.findings["severity"] == "problem").any():
            return [f"{counted(len(clean), 'other check')} found nothing.", *lines]
        checked = [f"Checked, and not found: {', '.join(clean)}."] if clean else []
        return checked + lines + overview.gaps(self.latest)


def _answer(run: Results) -> str:
    diagnosis = diagnose(run._runs[0])
    return verdict.first_line(diagnosis) if diagnosis else "nothing could be checked"


def _many_runs(results: Results, in_page: bool) -> Iterator[Block]:
    """Yield the overview, the pictures of a sweep, and the verdict of each run that has one."""
    yield from overview.blocks(results)
    varying = results.varying()
    names = ["memory_per_worker", "startup_time", "speed"]
    watched = results.summary["command"].notna().all()
    if "host" in varying or ("source" in varying and not watched):
        names.append("room")
    yield Block("", lambda: as_html(_pictures(names, results)))
    for run in results:
        findings = [glance.finding_block(finding, in_page) for finding in run.rows(Finding)]
        title = f"{describe(run.summary.iloc[0], varying or ['run_id'])}: {_answer(run)}."
        if findings:
            yield Block(f"{title}\n\n{as_text(findings)}", folded(title, findings).html)
        elif run.runs[0].watched:
            yield block("notice", title, "plain")


def _processes_and_pictures(title: str, run: Results, opened: bool) -> str:
    """Return the HTML of a run's process tree, and of each picture that it has the data for."""
    data = {
        "steps": run.spans[run.spans["kind"] == "waiting"],
        "ranks": run.summary["sync_share"].dropna(),
        "timeline": run.workers,
        "memory_over_time": run.memory,
        "job_memory": run.components,
        "samples": run.samples,
        "gpu_processes": run.gpus,
    }
    pictures = _pictures([name for name, rows in data.items() if len(rows)], run)
    inside = [block("tree", overview.tree(run)), *pictures]
    return folded(f"{title}Processes and pictures", inside, opened).html()


def _pictures(names: list[str], results: Results) -> list[Block]:
    return [embedding.block(getattr(plot, name), results) for name in names]
