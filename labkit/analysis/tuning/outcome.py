"""What a search amounts to: the settings, their gain, and the trials as `Results`."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from labkit.analysis.results import Results
from labkit.analysis.tuning.search import Search
from labkit.analysis.tuning.trial import Settings, Trial
from labkit.records.run import Run


@dataclass
class Outcome:
    search: Search
    limit: str
    """Where the memory limit comes from."""
    about: dict[str, Any]
    """The summary columns that all trials share."""
    seconds: float
    launches: int
    unfinished: str | None = None

    @property
    def best(self) -> dict[str, Any]:
        """Keyword arguments for the DataLoader. A default is left out, unless today's differs."""
        choice, usual = self.search.choice(), Settings._field_defaults
        today = self.search.loader.settings
        best = {k: v for k, v in choice._asdict().items() if {v, today[k]} != {usual.get(k)}}
        if not choice.num_workers:  # torch refuses these without workers.
            best |= {"prefetch_factor": None} if "prefetch_factor" in best else {}
            best |= {"multiprocessing_context": None} if self.search.loader.names_a_method else {}
        return best

    @property
    def gain(self) -> float:
        """Samples per second with `best`, over those with today's settings."""
        return self.rate(self.search.choice()) / self.rate(self.search.today)

    @property
    def gain_range(self) -> tuple[float, float]:
        """Two standard errors each way, and wider where repeats of a trial disagree."""
        pair = {self.search.choice(), self.search.today}
        spread = math.hypot(*map(self._spread, pair)) if len(pair) == 2 else 0
        return self.gain / (1 + spread), self.gain * (1 + spread)

    def rate(self, settings: Settings) -> float:
        """The trial that made a choice may have been lucky, so its repeat counts where there is one."""
        again = [t.speed.samples_per_s for t in self.search.of(settings) if t.confirms and t.speed]
        return statistics.mean(again) if again else self.search.rate(settings)

    def _spread(self, settings: Settings) -> float:
        speeds = self.search.speeds(settings)
        apart = max(abs(speed.samples_per_s / self.rate(settings) - 1) for speed in speeds)
        return max(apart, 2 * speeds[-1].error)

    @property
    def chosen(self) -> Trial:
        return self.search.latest(self.search.choice())[0]

    @property
    def ceiling(self) -> float:
        """Samples per second if the script never waited."""
        assert self.chosen.speed
        return self.chosen.speed.batch_samples / self.chosen.speed.step_s

    @property
    def results(self) -> Results:
        """One row of `summary` for each trial, in their order."""
        return Results(Run.from_summary(self._row(n, t)) for n, t in enumerate(self.search.trials))

    def _row(self, number: int, trial: Trial) -> dict[str, Any]:
        speed = trial.speed._asdict() if trial.speed else {}
        methods = [one.start_method for one in self.search.trials if one.start_method]
        return {
            **self.about,
            **trial.settings._asdict(),
            **{name: speed.get(name) for name in ("samples_per_s", "wait_share", "first_batch_s")},
            "run_id": f"{self.about['run_id']}-{number}",
            "status": "failed" if trial.failure else "ok",
            "error": trial.failure,
            "ranks": trial.ranks,
            "repeat": int(trial.confirms),
            "start_method_used": trial.start_method,
            "default_start_method": next(iter(methods), self.about["default_start_method"]),
            "worker_uss_mib": trial.worker_mib,
            "peak_mib": trial.peak_mib,
            "queued_mib": trial.queued_mib,
        }
