"""Persistent workers that have missed a change to the dataset."""

from collections.abc import Iterator

from labkit.diagnose.findings import Evidence, Found, finding, needs
from labkit.probe import events


@finding(
    "stale-workers",
    lesson="12_when_workers_go_wrong",
    needs=[needs.workers, needs.a_second_pass, needs.a_new_iterator_per_epoch, needs.the_detectors],
    fix="Keep that value in shared memory, such as a tensor after share_memory_(), and change it in "
    "place. Or set persistent_workers=False, so that each epoch's workers get the dataset anew.",
    hidden_by=["partly compared", "not compared"],
)
def stale_workers(evidence: Evidence) -> Iterator[Found]:
    """Find a change to the dataset that persistent workers have not got."""
    trace = evidence.trace
    for event in trace.all(events.Stale):
        who = trace.who(event.pid)
        if who.started_in is None:
            continue
        rank_pid, loader, first_pass = who.started_in
        epoch = trace.epoch_number(rank_pid, loader, first_pass + event.nth)
        when = f" between epochs {epoch - 1} and {epoch}" if epoch else ""
        for path in event.paths:
            yield Found(
                f"The script changed {path}{when}, and the "
                f"persistent workers of the loader at {evidence.where(who.loader)} still have the value "
                "that they started with.",
                path,
            )
