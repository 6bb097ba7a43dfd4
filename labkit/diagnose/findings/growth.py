"""Memory that keeps growing in a rank or a worker, and what holds it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from labkit.diagnose.findings import Evidence, Found, Saving, finding, grouped, needs
from labkit.measure.records.run import NODE, total
from labkit.measure.tables.passes import Who
from labkit.measure.tables.rows import Loader
from labkit.probe import events
from labkit.text import counted, in_mib

NAMED_MIB = 48  # The least growth that is reported, where its holder is known.
UNNAMED_MIB = 128
FREED_MIB = 1024
MIN_READINGS = 8
MIN_ITEMS = 8
TRAINERS_LOGITS = "evaluation_loop: all_preds"
_FREED = (
    "Most of that has been freed, but glibc's allocator keeps it in pieces that it does not reuse."
)
_FIXES = {
    "graphs": "Keep loss.item() or tensor.detach(). A tensor with its graph keeps its step's activations.",
    "graph": "Add up loss.item() or loss.detach(). The tensor itself keeps every step's graph.",
    "batches": "Do not keep batches. itertools.cycle stores all that it gives: write `while True: "
    "yield from loader` instead.",
    "freed": "If it gets too large, start the script with MALLOC_MMAP_THRESHOLD_=1048576, or use "
    "another allocator, such as jemalloc.",
    "memoised": "Give the cache a small maxsize, or remove it.",
}


@dataclass
class _Curve:
    who: Who
    readings: list[events.Reading]
    grown: list[events.Grown]
    """From the last count that found any."""
    freed: bool
    """Whether most of the growth is memory that was freed, and that the allocator keeps."""

    def rises(self, since: float) -> list[float]:
        """Return the MiB gained in each quarter of the batches, leaving out the first share `since`.

        Each level is the least that the process ever held again, so a passing peak is no rise.
        """
        first = self.readings[0].batches
        last = self.readings[-1].batches
        edges = [first + (last - first) * (since + (1 - since) * n / 4) for n in range(5)]
        levels = [min(r.mib for r in self.readings if r.batches >= edge - 1e-6) for edge in edges]
        return [after - before for before, after in pairwise(levels)]

    @property
    def mib(self) -> float:
        return sum(self.rises(0))

    def is_steady(self, least_mib: float, least_share: float) -> bool:
        """Return whether every quarter has its share of the growth. After warm-up, the last has none."""
        spans = map(self.rises, (0, 0.5))
        return any(sum(s) >= least_mib and min(s) >= least_share * sum(s) for s in spans)

    @property
    def pace(self) -> tuple[float, float]:
        """MiB a second and MiB a batch, over the second half of its batches."""
        *earlier, last = self.readings
        half = (earlier[0].batches + last.batches) / 2
        middle = [reading for reading in earlier if reading.batches <= half][-1]
        grown_mib = last.mib - middle.mib
        return grown_mib / (last.t - middle.t), grown_mib / (last.batches - middle.batches)

    @property
    def holder(self) -> events.Grown | None:
        """The object to blame. If its size is known, that must be a fair part of the growth."""
        sized = ("plain", "buffer", "batches", "reserved")
        fair = [holder for holder in self.grown if holder["mib"] > self.mib / 5]
        graphs = [holder for holder in self.grown if holder["kind"] in ("graphs", "graph")]
        # A few more objects in some list prove nothing.
        unsized = [
            holder
            for holder in self.grown
            if holder["kind"] not in sized and holder["items"] >= MIN_ITEMS
        ]
        return next(iter(fair + graphs + unsized), None)


def _curves(evidence: Evidence) -> Iterator[_Curve]:
    """Yield the memory curve of each process that has enough readings."""
    for reports in grouped(evidence.trace.all(events.Growth), lambda event: event.pid):
        readings = [reading for event in reports for reading in event.readings]
        grown = next((event.grown for event in reports[::-1] if event.grown), [])
        training = [position for position, reading in enumerate(readings) if reading.trains]
        if len(training) >= MIN_READINGS:  # A last evaluation would look like the end of warm-up.
            readings = readings[: training[-1] + 1]
        if len(readings) >= MIN_READINGS:
            counts = [
                (event.freed_mib, event.readings[-1].mib)
                for event in reports
                if event.freed_mib and event.readings
            ]
            freed = any(mib > (level - readings[0].mib) / 2 for mib, level in counts[-1:])
            yield _Curve(evidence.trace.who(reports[0].pid), readings, grown, freed)


@finding(
    "memory-grows",
    lesson="12_when_workers_go_wrong",
    needs=[needs.readings_of_growth, needs.all_reading],
    fix="No Python object that labkit can reach holds it. Look for native code that does not free "
    "its memory, with a tool such as memray.",
)
def memory_grows(evidence: Evidence) -> Iterator[Found]:
    """Find ranks and workers whose memory keeps growing, and name what holds it."""
    loaders: dict[int | None, Loader] = {row.loader: row for row in evidence.all(Loader)}
    growing = [
        c for c in _curves(evidence) if _is_growing(c) or _holds_all(c, loaders.get(c.who.loader))
    ]
    holders = (
        holder for event in evidence.trace.all(events.Growth) for holder in event.grown or ()
    )
    logits = [
        h for h in holders if h["path"].startswith(TRAINERS_LOGITS) and h["mib"] > UNNAMED_MIB
    ]
    if logits:  # They are freed after each evaluation, so the curve need not rise.
        yield _trainers_logits(evidence, max(holder["mib"] for holder in logits))
    for same in grouped(
        growing, lambda c: (c.who.role, c.who.loader, c.holder and c.holder["path"])
    ):
        worst = max(same, key=lambda curve: curve.mib)
        who = worst.who
        holder = worst.holder
        loader = loaders.get(who.loader)
        together = [
            c for c in same if (c.who.pid // NODE, c.who.epoch) == (who.pid // NODE, who.epoch)
        ]
        if logits and worst.who.role == "rank" and (holder is None or holder in logits):
            continue
        where = holder["path"] if holder else (loader or next(iter(loaders.values()))).where
        name = f"Worker {who.worker} of rank {who.rank}" if loader else f"Rank {who.rank}"
        parts = [f"{name} grew by {in_mib(worst.mib)} over {worst.readings[-1].batches:,} batches."]
        if len(together) > 1:
            parts.append(f"It is one of {counted(len(together), who.role)} that do.")
        if holder is None and worst.freed:
            text = " ".join([*parts, _FREED])
            yield Found(text, where, problem=worst.mib > FREED_MIB, fix=_FIXES["freed"])
            continue
        parts.append(_what(holder))
        stops = _will_stop(evidence, together, worst, loader)
        if not _is_growing(worst):
            parts.append("It has stopped only because each worker now holds the whole dataset.")
        elif not stops:
            parts.append(_outlook(evidence, worst, together, loader))
        # An array that one process fills is meant to be full. In several workers, each has a copy.
        copied = holder and holder["kind"] == "reserved" and together[1:] and loader
        yield Found(
            " ".join(parts),
            where,
            problem=bool(copied) or (not stops and worst.readings[-1].trains),
            fix=holder and _fix(holder, stops, in_workers=loader is not None),
            weight=worst.mib,
            saves=Saving(mib=sum(curve.mib for curve in together)),
        )


def _trainers_logits(evidence: Evidence, mib: float) -> Found:
    """Return the finding for an evaluation in which Hugging Face's Trainer keeps every logit."""
    evaluating = [loader for loader in evidence.loaders if not evidence.trains(loader)]
    return Found(
        "With compute_metrics set, Trainer keeps the logits of every batch of an evaluation. Its "
        f"all_preds grew to at least {in_mib(mib)}, and each step copies it to add a batch.",
        (evaluating or evidence.loaders)[-1].where,
        fix="Give Trainer preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1), or "
        "whatever smaller value compute_metrics needs. eval_accumulation_steps only moves the logits "
        "from the GPU to this memory.",
        weight=mib,
        saves=Saving(mib=mib),
    )


def _will_stop(
    evidence: Evidence, together: list[_Curve], worst: _Curve, loader: Loader | None
) -> bool:
    """Return whether what grows has a limit of its own, at which the job still fits in memory."""
    holder = worst.holder
    if holder is None or not holder["bound"]:
        return holder is not None and holder["kind"] == "reserved"
    if loader and holder["bound"] >= max(4 * holder["items"], loader.length or 0):
        return False  # That limit lets each worker cache the whole dataset.
    full_mib = max(holder["mib"], worst.mib / 2) * holder["bound"] / holder["items"]
    node = worst.who.pid // NODE
    peak_mib = max((total(s).taken for s in evidence.trace.samples_by_node[node]), default=0)
    return peak_mib + len(together) * (full_mib - worst.mib) < evidence.run.memory_limit(node).mib


def _fix(holder: events.Grown, stops: bool, in_workers: bool) -> str:
    fix = _FIXES.get(holder["kind"], f"Limit {holder['path']}, or keep less in it.")
    if stops:
        fix = "See that there is room for it when it is full."
    if in_workers:
        fix += " Each worker fills its own. For one copy, compute it beforehand into a labkit.SharedList."
    return fix


def _is_growing(curve: _Curve) -> bool:
    """Return whether growth is steady enough to report.

    A cache slows down as it fills. Growth without a name must keep its pace.
    """
    if curve.holder:
        return curve.is_steady(NAMED_MIB, least_share=0.02)
    return curve.is_steady(UNNAMED_MIB, least_share=0.1)


def _holds_all(curve: _Curve, loader: Loader | None) -> bool:
    """Return whether a worker has cached most of the dataset. The last count may be a quarter behind."""
    if not (loader and loader.length and loader.num_workers > 1 and curve.holder):
        return False
    counts = curve.holder["kind"] in ("plain", "container", "memoised")
    return counts and curve.holder["items"] >= 0.7 * loader.length and curve.mib >= NAMED_MIB


def _what(holder: events.Grown | None) -> str:
    """Return a sentence on the object that grows."""
    if holder is None:
        return "What grows was not found."
    path = holder["path"]
    items = f"at least {holder['items']:,}"
    bound = f" It stops at {holder['bound']:,}." if holder["bound"] else ""
    return {
        "graphs": f"{path} keeps {items} items, with tensors that still have their autograd graphs.",
        "graph": f"{path} is a tensor whose autograd graph gets longer, now {items} nodes.",
        "batches": f"Earlier batches are still held, by {path}.",
        "memoised": f"The memoised function {path} has kept {items} results.",
        "reserved": f"It fills memory that it had reserved, such as {path} of {in_mib(holder['mib'])}.",
        "buffer": f"{path} gets larger, now {in_mib(holder['mib'])}.",
    }.get(holder["kind"], f"{path} gets longer, now {items} items.") + bound


def _outlook(
    evidence: Evidence, worst: _Curve, together: list[_Curve], loader: Loader | None
) -> str:
    """Return sentences on how fast memory grows, and on when the job would meet its limit."""
    per_s, per_batch = worst.pace
    rate = f"{in_mib(per_s, 1)} a second" if per_s >= 1 else f"{in_mib(60 * per_s, 1)} a minute"
    text = f"Lately it grew by {rate}, or {per_batch:.2g} MiB a batch."
    ends = (
        ", if an epoch and its workers last that long" if loader and not loader.persistent else ""
    )
    node = worst.who.pid // NODE
    t = worst.readings[-1].t
    samples = [s for s in evidence.trace.samples_by_node[node] if s["t"] <= t]
    limit_mib, limit = evidence.run.memory_limit(node)
    all_per_s = sum(curve.pace[0] for curve in together)
    if not samples or all_per_s <= 0:
        return text
    left_s = (limit_mib - total(samples[-1]).taken) / all_per_s - (t - samples[-1]["t"])
    span = f"{max(0, left_s):,.0f} s" if left_s < 120 else f"{left_s / 60:,.0f} minutes"
    span = f"{left_s / 3600:,.0f} hours" if left_s > 7200 else span
    return f"{text} At that rate the job would meet {limit} in about {span}{ends}."
