"""The report on a run, or on two runs as before and after: text, notebook HTML, or one file."""

import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pandas as pd

from labkit import plot
from labkit.analysis import verdict
from labkit.analysis.findings import CHECKS
from labkit.analysis.labels import describe, number
from labkit.analysis.results import Results
from labkit.analysis.tables.memory import peaks
from labkit.analysis.tables.rows import Finding
from labkit.errors import (
    AlreadyExists,
    InvalidValue,
)
from labkit.host.files import StrPath, to_write, write_text
from labkit.text import counted
from labkit.views import html, lessons, overview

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
}
_GPU_FIGURES = {
    "cuda_processes": "Processes on the GPUs",
    "gpu_mib": "GPU memory (MiB)",
    "gpu_busy_share": "Time the GPU was busy",
}


class Report:
    choice = ""  # For a report that was pickled without one.

    def __init__(self, results: Results, choice: str = "") -> None:
        """`choice` says which runs were left out, if any were."""
        if not len(results):
            raise InvalidValue("There is nothing to report on. Give results or a run folder.")
        self.results, self.choice = results, choice
        self.latest = results[-1]

    def save(self, file: StrPath) -> None:
        """Write one HTML file that needs nothing else, pictures included."""
        path = to_write(file)
        if path.exists() and b"<title>labkit report" not in path.read_bytes()[:200]:
            raise AlreadyExists(f"{file} exists and is not a labkit report. Give another name.")
        write_text(
            path, html.render("page", body=self._html(opened=True), lessons=self._lessons(True))
        )

    def __repr__(self) -> str:
        if len(self.results) > 2:
            parts = [overview.as_text(self.results)]
            for name, answer, found in self._each():
                parts += [f"{name}: {answer}.", *map(_finding_text, found)] if answer else []
            return "\n\n".join(parts)
        parts = [self._heading(), *self._errors()]
        figures = self._figures()
        parts.append(figures.to_string(header=len(self.results) > 1) if len(figures) else "")
        parts += [overview.tree(self.latest)] if self.latest.epochs.empty else []
        parts += [*self._remarks(), *(change.text for change in self._changes())]
        parts += map(_finding_text, self.latest.rows(Finding))
        return "\n\n".join(filter(None, [*parts, self._next_step(), "\n".join(self._notes())]))

    def _repr_html_(self) -> str:
        return self._html(opened=False)

    def _html(self, opened: bool) -> str:
        if len(self.results) > 2:
            return overview.as_html(self.results) + self._sweep_html(opened)
        titles = ["Before: ", "After: "] if len(self.results) == 2 else [""]
        return html.render(
            "report",
            heading=self._heading(),
            errors=self._errors(),
            remarks=self._remarks(),
            figures=self._figures(),
            changes=self._changes(),
            findings=self.latest.rows(Finding),
            lessons=self._lessons(opened),
            next_step=self._next_step(),
            notes=self._notes(),
            runs=[
                (title, overview.tree(run), _encoded(_pictures(run), run))
                for title, run in zip(titles, self.results, strict=True)
            ],
            opened=opened,
        )

    def _sweep_html(self, opened: bool) -> str:
        varying = self.results.varying()
        pictures: list[Callable[..., Any]] = [plot.memory_per_worker, plot.startup_time, plot.speed]
        watched = self.results.summary["command"].notna().all()
        pictures += (
            [plot.room] if "host" in varying or ("source" in varying and not watched) else []
        )
        return html.render(
            "sweep",
            pictures=_encoded(pictures, self.results),
            runs=self._each(),
            lessons=self._lessons(opened),
        )

    def _each(self) -> list[tuple[str, str, list[Finding]]]:
        """Each run's name, verdict and findings. An experiment with nothing to say has no verdict."""
        varying = self.results.varying() or ["run_id"]
        return [
            (
                describe(run.summary.iloc[0], varying),
                _answer(run) if run.runs[0].watched or run.rows(Finding) else "",
                run.rows(Finding),
            )
            for run in self.results
        ]

    def _heading(self) -> str:
        row = self.latest.summary.iloc[0]
        name = describe(row, ["command"]) or describe(row, ["label"]) or "Experiment"
        name += ", after the change" if len(self.results) == 2 else ""
        status = "The exit code was 0." if row["status"] == "ok" else f"Status: {row['status']}."
        judged = self.latest.judged()
        if not judged or judged.evidence.trace.finished:
            status = "It ran to its end." if row["status"] == "ok" else status
        return f"{name}: {_answer(self.latest)}." + ("" if self._asked() else f" {status}")

    def _asked(self) -> bool:
        judged = self.latest.judged()
        return judged is not None and verdict.stopped_as_asked(judged.evidence)

    def _errors(self) -> list[str]:
        return [] if self._asked() else overview.errors(self.latest)

    def _remarks(self) -> list[str]:
        """Which runs and which loader the figures are of, and the peak beside its limit."""
        remarks = [self.choice] if self.choice else []
        if len(commands := self.results.summary["command"].dropna().unique()) > 1:
            remarks.append(f"The commands differ: the first run was {commands[0]}.")
        judged, limit = self.latest.judged(), self.latest.runs[0].meta.get("memory_limit")
        if judged and len(loaders := judged.evidence.loaders()) > 1 and self.latest.runs[0].watched:
            main = {epoch.loader for epoch in judged.evidence.trace.main_epochs}
            places = [one.where for one, *_ in loaders if one.loader in main and one.where]
            remarks += [
                f"Times and workers are those of the loader at {place}." for place in places
            ]
        if judged and limit and (found := peaks(judged.evidence.trace)):
            peak, whose = max(found)[0], "The fullest node's" if len(found) > 1 else "The"
            remarks.append(
                f"{whose} peak of {peak:,.0f} MiB is {peak / limit[0]:.0%} of {limit[1]}."
            )
        return remarks

    def _notes(self) -> list[str]:
        notes = (note for run in self.results for note in run.notes)  # Two runs are no repeats.
        mixed = self.results.summary["recorded"].nunique() > 1
        warning = ["Only one run is a recording, so do not compare their times."] if mixed else []
        return [*warning, *self._coverage(), *dict.fromkeys(notes)]

    def _figures(self) -> pd.DataFrame:
        summary = self.results.summary
        names = _FIGURES | (_GPU_FIGURES if summary["cuda_processes"].gt(0).any() else {})
        total = self.results.nearest_figure("total_pss_mib")
        wanted = [name for name in names if name == total or not name.startswith("total_")]
        table = summary[wanted].astype(object).T.dropna(how="all")
        table.columns = pd.Index(["before", "after"][: len(summary)])
        shares = table.index.str.endswith("_share")
        table[shares] = table[shares].map("{:.0%}".format, na_action="ignore")
        return table.map(number).rename(index=names)

    def _lessons(self, in_page: bool) -> dict[str, lessons.About]:
        runs = self.results if len(self.results) > 2 else self.latest
        return {one.lesson: lessons.about(one.lesson, in_page) for one in runs.rows(Finding)}

    def _next_step(self) -> str:
        judged = self.latest.judged()
        return verdict.next_step(*judged) if judged and self.latest.runs[0].watched else ""

    def _changes(self) -> list[verdict.Change]:
        both = [judged for run in self.results if (judged := run.judged())]
        return verdict.changes(*both) if len(both) == 2 else []

    def _coverage(self) -> list[str]:
        found = set(self.latest.findings["code"])
        found.update(*(change.codes for change in self._changes() if change.kind == "unknown"))
        unchecked = self.latest.unchecked()
        reasons: defaultdict[str, list[str]] = defaultdict(list)
        for code, reason in unchecked.items():
            reasons[reason] += [] if code in found else [code]
        clean = [code for code in CHECKS if code not in unchecked and code not in found]
        if not clean and len(reasons) == 1:
            return [
                f"Not checked ({why}): any other finding."
                if found
                else f"Nothing was checked: {why}."
                for why in reasons
            ]
        lines = [
            f"Not checked ({why}): {', '.join(codes)}." for why, codes in reasons.items() if codes
        ]
        if (self.latest.findings["severity"] == "problem").any():
            return [f"{counted(len(clean), 'other check')} found nothing.", *lines]
        checked = [f"Checked, and not found: {', '.join(clean)}."] if clean else []
        return checked + lines + overview.gaps(self.latest)


def _answer(run: Results) -> str:
    judged = run.judged()
    return verdict.first_line(*judged) if judged else "nothing could be checked"


def _pictures(run: Results) -> list[Callable[..., Any]]:
    tables: dict[Any, pd.DataFrame] = {
        plot.steps: run.spans[run.spans["kind"] == "waiting"],
        plot.timeline: run.workers,
        plot.memory_over_time: run.memory,
        plot.job_memory: run.components,
        plot.samples: run.samples,
        plot.gpu_processes: run.gpus,
    }
    return [picture for picture, table in tables.items() if len(table)]


def _encoded(pictures: list[Callable[..., Any]], results: Results) -> list[tuple[str, str]]:
    return [html.picture(picture, results) for picture in pictures]


def _finding_text(finding: Finding) -> str:
    return (
        f"{finding.severity.upper()} {finding.code} at {finding.where}\n"
        f"  {finding.message}\n  Fix: {finding.fix} (lesson {finding.lesson})"
        + (f"\n\n{textwrap.indent(finding.details, '  ')}" if finding.details else "")
    )
