"""The tables about loading: workers, start-up, epochs and samples."""

import base64
import re
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from labkit.analysis.tables import rows
from labkit.analysis.tables.columns import PHASES
from labkit.analysis.tables.trace import Trace
from labkit.probe import events
from labkit.records.run import damaged

_LOG_LINE = re.compile(r"^rank (\d+) epoch (\d+) loss (\S+) weights (\S+)$", re.MULTILINE)


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def workers(trace: Trace) -> Iterator[rows.Worker]:
    """Where each worker's start-up went."""
    ready, fetched = trace.by_pid(events.WorkerReady), trace.by_pid(events.FirstFetch)
    started = trace.all(events.WorkerStarted)
    called = {(e.pid, e.loader, e.epoch): e.began for e in reversed(started)}
    called |= {(e.pid, e.loader, e.epoch): e.began for e in trace.all(events.IterReturned)}
    for event in started:
        own, fetch = ready.get(event.worker_pid), fetched.get(event.worker_pid)
        forked = event.start_method == "fork"
        marks: list[float | None] = [event.began, event.pickled, None, None, None, None]
        if own:
            running = own.unpickled if forked else own.born
            marks[2:] = running, own.imported or running, own.unpickled, own.t
        marks += (fetch.began, fetch.t) if fetch else (None, None)
        seconds = {
            phase: None if start is None or end is None else max(0.0, end - start)
            for phase, start, end in zip(PHASES, marks[:-1], marks[1:], strict=True)
        }
        yield rows.Worker(
            **trace.identity(event.worker_pid),
            worker=event.worker,
            loader=trace.loader_number(event.pid, event.loader),
            epoch=trace.first_epoch_served(event.pid, event.loader, event.epoch),
            pickle_bytes=0 if forked else event.pickle_bytes,
            start_method=event.start_method,
            began_s=event.began - called[event.pid, event.loader, event.epoch],
            phases=rows.Phases(**seconds),
        )


def startup(trace: Trace) -> Iterator[rows.Startup]:
    started = defaultdict(list)
    for event, worker in zip(trace.all(events.WorkerStarted), workers(trace), strict=True):
        started[event.pid, event.loader, event.epoch].append(worker)
    for epoch in trace.all_passes:
        own = started[epoch.pid, epoch.iter.loader, epoch.iter.epoch]
        first = epoch.state.first_batch if epoch.state else None
        yield rows.Startup(
            **trace.identity(epoch.pid),
            loader=epoch.loader,
            epoch=epoch.number,
            start_method=own[0].start_method if own else None,
            iter_s=epoch.iter.t - epoch.iter.began,
            first_batch_s=first - epoch.iter.began if first else None,
            shutdown_s=epoch.shutdown_s,
            workers_started=len(own),
            pickle_bytes=own[0].pickle_bytes if own else None,
            phases=rows.Phases(**{p: median(getattr(w.phases, p) for w in own) for p in PHASES}),
        )


def epochs(trace: Trace) -> Iterator[rows.Epoch]:
    """Counts come from the probe. The loss comes from the training script's own log."""
    logged: dict[tuple[int | None, int | None], tuple[float, float]] = {
        (int(rank), int(epoch)): (float(loss), float(weights))
        for rank, epoch, loss, weights in _LOG_LINE.findall(trace.run.output.replace("\r", ""))
    }
    for epoch in trace.epochs:
        state, progress = epoch.state, epoch.progress
        loss, weights = logged.get((trace.who(epoch.pid).rank, epoch.number), (None, None))
        held_s = state.held_s if state else 0
        yield rows.Epoch(
            **trace.identity(epoch.pid),
            loader=epoch.loader,
            epoch=epoch.number,
            batches=progress.batches if progress else 0,
            samples=progress.samples if progress else 0,
            order=state.order if state else None,
            seconds=progress.t - epoch.iter.began - held_s if progress else None,
            data_wait_s=progress.wait_s if progress else None,
            loss=loss,
            weights=weights,
            complete=state.complete if state else None,
            ended=state.ended if state else None,
            training=trace.trains(epoch),
        )


def samples(trace: Trace) -> Iterator[rows.SampleRead]:
    for epoch in trace.epochs:
        who = trace.who(epoch.pid)
        if not (epoch.state and epoch.state.ids and who.role == "rank") or epoch.number is None:
            continue
        try:
            packed = zlib.decompress(base64.b64decode(epoch.state.ids))
            pairs = np.frombuffer(packed, "<i8").reshape(-1, 2)
        except (zlib.error, ValueError):
            raise damaged(trace.run.id, "its sample ids cannot be unpacked") from None
        for position, (sample, worker) in enumerate(pairs.tolist()):
            yield rows.SampleRead(
                rank=who.rank,
                loader=epoch.loader,
                epoch=epoch.number,
                worker=worker if worker >= 0 else None,
                position=position,
                sample_id=sample,
                stride=epoch.state.stride or 1,
            )
