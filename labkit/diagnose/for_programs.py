"""Results for programs: versioned JSON, and exit codes. docs/automation.md describes both."""

import json
from pathlib import Path
from typing import Any

import msgspec

import labkit
from labkit.diagnose import glance, verdict
from labkit.diagnose.diagnosis import CHECKS, diagnose
from labkit.errors import AlreadyExists
from labkit.lab.results import Results
from labkit.measure.host.files import StrPath, to_write, write_bytes
from labkit.measure.tables.columns import MEASURES
from labkit.measure.tables.rows import ReadingStage
from labkit.measure.tables.tables import Tables

FORMAT = 1
PROBLEM = 3
UNCHECKED = 4
_START = b'{\n  "labkit": '
_WORST_FIRST = ("failed", "problem", "unchecked", "passed")


def claim(file: StrPath) -> Path:
    """Return the path of a result's file, unless writing there would fail or destroy another file."""
    path = to_write(file)
    if path.exists() and path.stat().st_size and not path.read_bytes().startswith(_START):
        raise AlreadyExists(f"{file} exists and is not a labkit result. Give another name.")
    return path


def write(file: StrPath, kind: str, content: dict[str, Any]) -> None:
    """Write a result. A number that is missing becomes null."""
    whole = {"labkit": labkit.__version__, "format": FORMAT, "kind": kind, **content}
    text = json.dumps(msgspec.json.decode(msgspec.json.encode(whole, enc_hook=_plain)), indent=2)
    write_bytes(claim(file), f"{text}\n".encode())


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


def of_report(results: Results) -> dict[str, Any]:
    """Return a report's content. Of two runs the second is judged, and of more the worst."""
    runs = [_of_run(tables) for tables in results._runs]
    judged = runs[-1:] if len(runs) == 2 else runs
    worst = min(judged, key=lambda run: _WORST_FIRST.index(run["outcome"]))
    both = [diagnosis for tables in results._runs if (diagnosis := diagnose(tables))]
    changes = verdict.changes(*both) if len(runs) == len(both) == 2 else []
    return {
        "outcome": worst["outcome"],
        "exit_code": worst["exit_code"],
        "runs": runs,
        "changes": {code: change.kind for change in changes for code in sorted(change.codes)},
    }


def _of_run(tables: Tables) -> dict[str, Any]:
    """Return one run's verdict, figures and findings. A row of a summary.csv has only figures."""
    row = tables.summary_cells()
    diagnosis = diagnose(tables)
    found = diagnosis.found if diagnosis else []
    unchecked = (
        diagnosis.unchecked() if diagnosis else dict.fromkeys(CHECKS, "a summary holds no evidence")
    )
    codes = {finding.code for finding in found}
    return {
        **{
            name: row.get(name)
            for name in ("run_id", "command", "status", "exit_code", "machine", "busy")
        },
        "outcome": verdict.outcome(diagnosis) if diagnosis else "unchecked",
        "verdict": verdict.first_line(diagnosis) if diagnosis else "nothing could be checked",
        "figures": {name: row.get(name) for name in ("ranks", "num_workers", "wall_s", *MEASURES)},
        "reading": tables.all(ReadingStage),
        "findings": glance.by_cost(found, "problem") + glance.by_cost(found, "note"),
        "passed": [code for code in CHECKS if code not in unchecked and code not in codes],
        "unchecked": {code: why for code, why in unchecked.items() if code not in codes},
    }


def exit_code(content: dict[str, Any]) -> int:
    """Return the exit code of `--fail-on problem`. A script's own failure keeps its code."""
    if content["outcome"] == "failed":
        code = content["exit_code"] or 1
        return 128 - code if code < 0 else code
    return {"passed": 0, "problem": PROBLEM, "unchecked": UNCHECKED}[content["outcome"]]
