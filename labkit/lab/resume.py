"""Lets a sweep go on where it was, by finding its steps among the runs in its folder."""

import json
import shutil
from pathlib import Path

from labkit.errors import Unreadable
from labkit.measure.host import machine
from labkit.measure.host.machine import Machine
from labkit.measure.launch.supervise import Control, Job, supervise
from labkit.measure.records import saved
from labkit.measure.records.run import Purpose, Run


class Resumer:
    def __init__(self, folder: Path) -> None:
        """Find the run that counts for each step: a successful one if any, and never a live one."""
        found = sorted(saved.list_runs(folder), key=lambda run: run.meta["status"] == "ok")
        self._earlier = {
            _step_key(run.meta, run.meta["machine"]): run
            for run in found
            if run.meta["mode"] == "experiment" and not saved.is_live(run.meta)
        }

    def run(self, job: Job, folder: Path | None, control: Control) -> Run:
        """Return a step's earlier run if that is whole. Else run the job, in place of a failed run."""
        earlier = self._earlier.get(_step_key(job.purpose, machine.describe()))
        succeeded = earlier is not None and earlier.meta["status"] == "ok"
        if earlier and succeeded:
            try:
                run = saved.read(earlier.folder)
                if "incomplete" not in run.meta:
                    control.runs.append(run)
                    return run
            except Unreadable as error:
                saved.skip(error)
        run = supervise(job, folder, control)
        if earlier and not succeeded and run.meta["status"] != "cancelled":
            shutil.rmtree(earlier.folder, ignore_errors=True)
        return run


def _step_key(purpose: Purpose, made_on: Machine) -> str:
    """Return which step of a sweep a run is. A longer timeout does not make it another step."""
    settings = {name: value for name, value in purpose["settings"].items() if name != "timeout_s"}
    same = [purpose.get("dataset_digest"), purpose.get("repeat"), purpose.get("jobs_at_once")]
    return json.dumps([settings, *same, made_on], sort_keys=True)
