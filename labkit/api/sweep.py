"""`sweep`."""

from typing import Any

from tqdm import tqdm

from labkit.analysis.results import Results
from labkit.api.steps import Subject, conclude, execute, plan, subject
from labkit.host.files import StrPath

STANDARD_WORKERS = (0, 1, 2, 4)


def sweep(
    experiment: Subject = None,
    *,
    repeats: int = 1,
    out: StrPath | None = None,
    progress: bool = True,
    **values: Any,
) -> Results:
    """Run every combination of the listed settings, such as `num_workers=[0, 1, 2]`.

    It takes an experiment or your own DataLoader. Repeats are interleaved, so that a slow minute
    does not land on one setting alone. With `out`, a sweep that was stopped continues where it was.
    """
    shape = "{desc}{bar} {n}/{total} runs, {elapsed} spent, {remaining} left"
    with subject(experiment) as start:
        steps = plan(start, repeats, values)
        with tqdm(
            total=len(steps), bar_format=shape, disable=not progress, smoothing=0, ncols=72
        ) as bar:
            return conclude(
                lambda control: execute(
                    steps, out, control, resume=True, on_run=lambda _: bar.update()
                )
            )
