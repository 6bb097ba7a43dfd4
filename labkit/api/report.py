"""`report`: the findings of results or run folders."""

from labkit.analysis.results import Results, load
from labkit.host.files import StrPath
from labkit.views.report import Report


def report(*given: Results | StrPath) -> Report:
    """A report on results or run folders. Exactly two runs are shown as before and after."""
    parts = [one if isinstance(one, Results) else load(one) for one in given]
    folders = [one for one in given if not isinstance(one, Results)]
    if len(folders) == len(given) > 1:
        merged = load(folders)
        if len(merged) < sum(map(len, parts)):  # The folders are nodes of one job.
            parts = [merged]
    return Report(sum(parts, Results()))
