"""The report on a run, or on two runs as before and after: text, notebook HTML, or one file."""

import base64
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from labkit import plot
from labkit.analysis.findings import CHECKS
from labkit.analysis.labels import describe, number
from labkit.analysis.results import Results
from labkit.analysis.tables.rows import Finding
from labkit.errors import (
    AlreadyExists,
    InvalidValue,
)
from labkit.host.files import StrPath, write_text
from labkit.text import counted
from labkit.views import html, overview

_FIGURES = (
    "first_batch_s",
    "later_first_batch_s",
    "worker_uss_mib",
    "total_pss_mib",
    "samples_per_s",
)
_FIGURES_WITH_GPU = (*_FIGURES, "cuda_processes", "gpu_mib")


class Report:
    def __init__(self, results: Results) -> None:
        if not len(results):
            raise InvalidValue("There is nothing to report on. Give results or a run folder.")
        self.results = results
        self.latest = results[-1]

    def save(self, file: StrPath) -> None:
        """Write one HTML file that needs nothing else, pictures included."""
        path = Path(file)
        if path.exists() and b"<title>labkit report" not in path.read_bytes()[:200]:
            raise AlreadyExists(f"{file} exists and is not a labkit report. Give another name.")
        write_text(path, html.render("page", body=self._html(opened=True)))

    def __repr__(self) -> str:
        if len(self.results) > 2:
            return overview.as_text(self.results)
        parts = [self._heading(), *overview.errors(self.latest)]
        figures = self._figures()
        parts.append(figures.to_string(header=len(self.results) > 1) if len(figures) else "")
        parts += self._changes()
        parts += map(_finding_text, self.latest.rows(Finding))
        return "\n\n".join(filter(None, [*parts, "\n".join(self._coverage() + self.results.notes)]))

    def _repr_html_(self) -> str:
        return self._html(opened=False)

    def _html(self, opened: bool) -> str:
        if len(self.results) > 2:
            return overview.as_html(self.results) + self._sweep_html()
        titles = ["Before: ", "After: "] if len(self.results) == 2 else [""]
        return html.render(
            "report",
            heading=self._heading(),
            errors=overview.errors(self.latest),
            figures=self._figures(),
            changes=self._changes(),
            findings=self.latest.rows(Finding),
            notes=self._coverage() + self.results.notes,
            runs=[
                (title, overview.tree(run), _encoded(_pictures(run), run))
                for title, run in zip(titles, self.results, strict=True)
            ],
            opened=opened,
        )

    def _sweep_html(self) -> str:
        varying = self.results.varying()
        pictures: list[Callable[..., Any]] = [plot.memory_per_worker, plot.startup_time]
        pictures += [plot.room] if {"source", "host"} & {*varying} else []
        runs = [
            (describe(run.summary.iloc[0], varying or ["run_id"]), run.rows(Finding))
            for run in self.results
        ]
        return html.render("sweep", pictures=_encoded(pictures, self.results), runs=runs)

    def _heading(self) -> str:
        row = self.latest.summary.iloc[0]
        problems = (self.latest.findings["severity"] == "problem").sum()
        verdict = f"{counted(problems, 'problem')}" if problems else "no problem found"
        if self.latest.table("loaders").empty:
            verdict = "nothing could be checked"
        verdict += " after the change" if len(self.results) == 2 else ""
        name = describe(row, ["command"]) or describe(row, ["label"]) or "Experiment"
        return f"{name}: {verdict}. Status: {row['status']}."

    def _figures(self) -> pd.DataFrame:
        summary = self.results.summary
        wanted = _FIGURES_WITH_GPU if summary["cuda_processes"].gt(0).any() else _FIGURES
        table = summary[["ranks", "num_workers", "start_method_used", *wanted]].astype(object).T
        table.columns = pd.Index(["before", "after"][: len(summary)])
        return table.dropna(how="all").map(number)

    def _changes(self) -> list[str]:
        if len(self.results) != 2:
            return []
        before, after = (
            set(run.findings.query("severity == 'problem'")["code"]) for run in self.results
        )
        blind = self.latest.unchecked().keys()
        noted = set(self.latest.findings["code"]) - after
        groups = {
            "Fixed": before - after - blind - noted,
            "Now only a note": before & noted,
            "Not checked this time": (before - after - noted) & blind,
            "New": after - before,
        }
        return [f"{name}: {', '.join(sorted(codes))}." for name, codes in groups.items() if codes]

    def _coverage(self) -> list[str]:
        found = set(self.latest.findings["code"])
        unchecked = self.latest.unchecked()
        reasons: defaultdict[str, list[str]] = defaultdict(list)
        for code, reason in unchecked.items():
            reasons[reason] += [] if code in found else [code]
        clean = [code for code in CHECKS if code not in unchecked and code not in found]
        lines = [
            f"Not checked ({why}): {', '.join(codes)}." for why, codes in reasons.items() if codes
        ]
        if (self.latest.findings["severity"] == "problem").any():
            return [f"{counted(len(clean), 'other check')} found nothing.", *lines]
        checked = [f"Checked, and not found: {', '.join(clean)}."] if clean else []
        return checked + lines + overview.gaps(self.latest)


def _pictures(run: Results) -> list[Callable[..., Any]]:
    tables: dict[Any, pd.DataFrame] = {
        plot.timeline: run.workers,
        plot.memory_over_time: run.memory,
        plot.job_memory: run.components,
        plot.samples: run.samples,
        plot.gpu_processes: run.gpus,
    }
    return [picture for picture, table in tables.items() if len(table)]


def _encoded(pictures: list[Callable[..., Any]], results: Results) -> dict[str, str]:
    return {
        picture.__name__.replace("_", " "): base64.b64encode(plot.png(picture, results)).decode()
        for picture in pictures
    }


def _finding_text(finding: Finding) -> str:
    return (
        f"{finding.severity.upper()} {finding.code} at {finding.where}\n"
        f"  {finding.message}\n  Fix: {finding.fix} (lesson {finding.lesson})"
    )
