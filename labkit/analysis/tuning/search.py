"""Chooses the next trial from those so far. A model says where to look, and only measurements decide."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from labkit.analysis.tuning.trial import Settings, Speed, Trial, queues_mib
from labkit.probe import events

CLOSE = 0.97  # A speed within this of the fastest is as good.
MOST_TRIALS, MOST_REPEATS, MOST_WORKERS, DEEPEST = 16, 6, 64, 16
DEAR_S = 5  # Where workers take this long to start, a trial must promise more.
HANDOVER_S = 0.005  # Taking a finished batch from a worker can take this long.


@dataclass
class Search:
    loader: events.Tunable
    cores: int
    limit_mib: float
    shared_mib: float | None
    """The room in /dev/shm."""
    length: int | None = None
    """The batches of a pass."""
    on_gpu: bool = False
    asks_for_worker: bool = False
    replays: bool = False
    stale: bool = False
    """The script changes its dataset between passes, which persistent workers would not see."""
    trials: list[Trial] = field(default_factory=list)

    @property
    def today(self) -> Settings:
        return Settings(**self.loader.settings).plain()

    def of(self, settings: Settings) -> list[Trial]:
        return [trial for trial in self.trials if trial.settings == settings]

    def speeds(self, settings: Settings) -> list[Speed]:
        return [trial.speed for trial in self.of(settings) if trial.speed]

    def rate(self, settings: Settings) -> float:
        speeds = self.speeds(settings)
        return statistics.fmean([s.samples_per_s for s in speeds], [s.seconds for s in speeds])

    def memory_mib(self, settings: Settings) -> float | None:
        return max((trial.full_mib for trial in self.of(settings) if trial.full_mib), default=None)

    def usable(self) -> list[Settings]:
        """What was measured, never failed, and fits. If nothing fits, what takes least."""
        measured = [
            settings
            for settings in dict.fromkeys(trial.settings for trial in self.trials)
            if self.speeds(settings) and self._allowed(settings)
            if settings == self.today or not any(trial.failure for trial in self.of(settings))
        ]
        fitting = [one for one in measured if (self.memory_mib(one) or 0) <= self.limit_mib]
        return fitting or sorted(measured, key=lambda one: self.memory_mib(one) or 0)[:1]

    def choice(self) -> Settings:
        usable = self.usable()
        fastest = max(map(self.rate, usable), default=0)
        return min((one for one in usable if self.rate(one) >= CLOSE * fastest), default=self.today)

    def next(self) -> Trial | None:
        """None when the choice has been measured again beside today's settings."""
        if not self.usable():
            return None
        again = [trial for trial in self.trials if trial.confirms]
        lost = any(trial.settings not in (*self.usable(), self.today) for trial in again)
        if (lost or not again) and len(self.trials) < MOST_TRIALS:
            for idea in map(Settings.plain, self._ideas()):
                if not self.of(idea) and self._allowed(idea) and self._fits(idea):
                    return Trial(idea)
        pair = [self.choice(), self.today]
        if pair[0] == pair[1] or len(again) >= MOST_REPEATS:
            return None
        # Those whose workers are running go first. Both go twice if the machine's pace has changed,
        # or if the cores set it, since other programs then do too.
        pair.sort(key=lambda one: one != self.trials[-1].settings)
        rates = [[speed.samples_per_s for speed in self.speeds(one)] for one in pair]
        changed = any(min(own) < 0.88 * max(own) for own in rates)
        trial, speed = self.latest(self.choice())
        twice = (changed or self.cores_are_full(trial)) and speed.first_batch_s < DEAR_S
        counts = {one: sum(trial.settings == one for trial in again) for one in pair}
        due = min(pair, key=lambda one: counts[one])
        return Trial(due, confirms=True) if counts[due] < 1 + twice else None

    def most_workers(self) -> int:
        """More would share a file, or replay a stream. One worker shows whether a stream asks."""
        unsplit = self.loader.stream and (self.replays or not self.asks_for_worker)
        if unsplit or (self.loader.handles and self._forks()):
            return max(1, self.today.num_workers)
        return max(self.today.num_workers, min(MOST_WORKERS, self.length or MOST_WORKERS))

    def _forks(self) -> bool:
        return not any(trial.start_method not in (None, "fork") for trial in self.trials)

    def _allowed(self, settings: Settings) -> bool:
        if self.stale and settings.persistent_workers > self.today.persistent_workers:
            return False
        if not settings.num_workers:  # The rank would not call worker_init_fn.
            return not (self.loader.sets_up_workers and self.today.num_workers)
        return settings.num_workers <= self.most_workers()

    def _fits(self, settings: Settings) -> bool:
        """By the nearest trial. Nothing is tried above one that failed or outgrew the limit."""
        failed = [trial.settings for trial in self.trials if trial.failure]
        if any(f.num_workers and all(map(lambda a, b: a >= b, settings, f)) for f in failed):
            return False
        known = [trial for trial in self.trials if trial.full_mib]
        if not known:
            return True
        near = min(known, key=lambda t: (not t.worker_mib, abs(t.settings[0] - settings[0])))
        queued = queues_mib(near, settings)
        more = near.ranks * (settings.num_workers - near.settings.num_workers)
        rest = (near.full_mib or 0) - queues_mib(near, near.settings)
        needed = rest + more * (near.worker_mib or near.batch_mib) + queued
        smaller = all(
            settings < one.settings and (one.full_mib or 0) > self.limit_mib for one in known
        )
        return (needed <= self.limit_mib or smaller) and queued <= (self.shared_mib or math.inf)

    def _ideas(self) -> Iterator[Settings]:
        """The most promising first."""
        leader, choice = max(self.usable(), key=self.rate), self.choice()
        yield from self._modelled(leader)
        if self.on_gpu:
            yield (pinned := choice._replace(pin_memory=True))
            yield from (
                self._modelled(pinned) if self.speeds(pinned) else ()
            )  # Its step may be shorter.
        if leader == choice and leader.num_workers:
            yield from self._more(leader)
        if (self.memory_mib(choice) or 0) > self.limit_mib:
            yield choice._replace(num_workers=choice.num_workers // 2, prefetch_factor=1)
        # Workers that slow each other down may be too many. Halve the gap to what was too few.
        fewer = max((one for one in self.usable() if one[0] < choice[0]), default=Settings(0))
        middle = (fewer.num_workers + choice.num_workers + 1) // 2
        crowded = not self.speeds(fewer) or self._read_s(choice) > 1.25 * self._read_s(fewer)
        if (
            crowded
            and self.latest(choice)[1].first_batch_s < DEAR_S
            and middle <= 0.85 * choice.num_workers
        ):
            yield choice._replace(num_workers=middle)
        yield from self._modelled(choice)

    def _modelled(self, known: Settings) -> Iterator[Settings]:
        """The fewest workers that the model, from one trial, expects to be quickest."""
        speed, fitting = self.latest(known)[1], self._fitting(known)
        periods = {n: self._period_s(known, n) for n in fitting if self._allowed(fitting[n])}
        quickest = min(periods.values(), default=0)
        for tolerance in (0.98, 0.95):  # The second may save a worker.
            enough = min((n for n in periods if quickest >= tolerance * periods[n]), default=0)
            saves = enough < self.choice().num_workers and speed.first_batch_s < DEAR_S
            if tolerance == 0.98 or saves:
                yield fitting[enough]
        if self._period_s(known, 0) < speed.period_s / 0.9:
            yield fitting[0]

    def _more(self, known: Settings) -> Iterator[Settings]:
        """For a wait that the model did not foresee."""
        (trial, speed), fitting = self.latest(known), self._fitting(known)
        if speed.wait_share <= (0.2 if speed.first_batch_s > DEAR_S else 1 - CLOSE):
            return
        stalls = trial.keeps_up and speed.wait_share * speed.period_s > HANDOVER_S
        if stalls and not speed.whole_passes:
            yield known._replace(prefetch_factor=min(DEEPEST, 2 * known.prefetch_factor))
        if (stalls or not trial.keeps_up) and not self.cores_are_full(trial):
            workers = math.ceil(known.num_workers / max(0.5, 1 - speed.wait_share))
            yield fitting.get(min(workers, max(fitting)), known)

    def _fitting(self, like: Settings) -> dict[int, Settings]:
        """By number of workers, with shorter queues where memory asks for that."""
        depth = max(2, like.prefetch_factor) if len(self.trials) > 1 else 2
        base = like._replace(persistent_workers=self._keeps())
        found = {0: Settings(0, pin_memory=like.pin_memory)}
        for workers, factor in itertools.product(range(1, self.most_workers() + 1), (1, 2, depth)):
            if self._fits(one := base._replace(num_workers=workers, prefetch_factor=factor)):
                found[workers] = one
        return found

    def _read_s(self, settings: Settings) -> float:
        effort = self.latest(settings)[0].effort
        return effort.seconds / effort.batches if effort else 0

    def latest(self, settings: Settings) -> tuple[Trial, Speed]:
        return [(trial, trial.speed) for trial in self.of(settings) if trial.speed][-1]

    def _keeps(self) -> bool:
        """Whether workers should persist: starting them takes over 3% of the quickest pass."""
        started = [one for one in self.usable() if one.num_workers]
        if self.today.persistent_workers or self.stale or not (started and self.length):
            return self.today.persistent_workers
        trial, speed = self.latest(started[-1])
        start_s = speed.first_batch_s - (trial.effort.alone_s if trial.effort else 0)
        pass_s = self.length * self._period_s(started[-1], self.most_workers())
        return start_s > max(0.1, (1 - CLOSE) * pass_s)

    def _period_s(self, known: Settings, workers: int) -> float:
        """The model: a batch takes a step, or its share of the reading, or of the cores' time."""
        trial, speed = self.latest(known)
        effort, step_s = trial.effort, speed.step_s
        read_s, cpu_s = (effort.alone_s, effort.cpu_s / effort.batches) if effort else (0, 0)
        if not workers:
            return read_s + step_s
        cpu_s = min(cpu_s, read_s) + speed.rank_cpu_s * bool(known.num_workers)
        on_cores = cpu_s * trial.ranks / self.cores
        if not (speed.whole_passes and self.length):
            # Where workers kept up, the pace was as good as it gets with workers.
            alike = [t for t in self.trials if t.keeps_up and t.settings[3] == known.pin_memory]
            floor_s = min((t.speed.period_s for t in alike if t.speed), default=step_s)
            return max(floor_s, read_s / workers, min(on_cores, floor_s) if alike else on_cores)
        rounds = math.ceil(self.length / workers)
        last = self.length - (rounds - 1) * workers
        pass_s = max(read_s + self.length * step_s, rounds * read_s + last * step_s)
        return max(pass_s / self.length, on_cores)

    def cores_are_full(self, trial: Trial) -> bool:
        if not (trial.speed and trial.effort):
            return False
        cpu_s = trial.effort.cpu_s / trial.effort.batches * bool(trial.settings.num_workers)
        busy = (cpu_s + trial.speed.rank_cpu_s) * trial.ranks / trial.speed.period_s
        return busy > max(0.75 * self.cores, self.cores - 0.6 * trial.ranks)
