"""`report`: the findings of results or run folders."""

from labkit.analysis.results import Results, load
from labkit.host.files import StrPath
from labkit.views.report import Report


def report(*given: Results | StrPath) -> Report:
    """A report on results or run folders. Two runs are shown as before and after.

    Of several runs of a watched script, the latest are compared, unless they are a series over
    `num_workers`.
    """
    parts = [one if isinstance(one, Results) else load(one) for one in given]
    folders = [one for one in given if not isinstance(one, Results)]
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
