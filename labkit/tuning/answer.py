"""What `tune` returns: the settings, their gain, what would gain more, and all that as text."""

import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from labkit.diagnose import watch
from labkit.diagnose.findings import grouped
from labkit.diagnose.findings.bottleneck import slow_lines
from labkit.lab.results import Results
from labkit.plot import embedding
from labkit.probe.tuning.copies import Undone
from labkit.text import counted, in_mib, listed
from labkit.tuning import picture, safety, terms
from labkit.tuning.search import CLOSE, WORTH_A_CHANGE, Search
from labkit.tuning.trial import Settings
from labkit.views.blocks import Block, Shown, block, folded, small_print, table
from labkit.views.labels import duration, number


@dataclass(repr=False)
class Tuning(Shown):
    search: Search
    given: list[str] | str | None
    """The user's command, as they gave it."""
    limit: str
    """Where the memory limit comes from."""
    seconds: float
    unfinished: str | None
    undone: Undone

    @property
    def new_files(self) -> list[Path]:
        """The files and folders that the script made."""
        return self.undone.new

    @property
    def best(self) -> dict[str, Any]:
        """Keyword arguments that are safe to paste into the DataLoader."""
        return self._arguments(self.search.choice(pasted=True))

    @property
    def command(self) -> list[str] | str | None:
        """The user's command with the answer in it, if that is where the settings come from."""
        if self.given is None:
            return None
        held = self.search.held
        answer = self._arguments(self.search.choice())
        changes = {name: v for name, v in answer.items() if v != held.settings.get(name, ...)}
        words = watch.split(self.given) if isinstance(self.given, str) else self.given
        changed = terms.command_with(words, held, changes)
        return watch.join(changed) if changed and isinstance(self.given, str) else changed

    @property
    def gain(self) -> float:
        """Samples per second with the answer, over those with today's settings."""
        return self.rate(self.search.choice()) / self.rate(self.search.baseline)

    @property
    def gain_range(self) -> tuple[float, float]:
        """As wide as the repeats of the two trials disagree, and at least 3% each way."""
        pair = {self.search.choice(), self.search.baseline}
        spread = max(1 - CLOSE, math.hypot(*map(self._spread, pair))) if len(pair) == 2 else 0
        return self.gain / (1 + spread), self.gain * (1 + spread)

    @property
    def ceiling(self) -> float:
        """Samples per second if the script never waited."""
        trial = self.search.latest(self.search.choice())
        return (trial.measures.samples_per_s or 0) * trial.period_s / self.search.step_s

    @property
    def further(self) -> pd.DataFrame:
        """What gains more than the answer, but needs a change or a check first."""
        search = self.search
        rows = []
        needs = {option: set(search.conditions(option)) for option in search.usable()}
        for alike in grouped(filter(needs.get, needs), lambda option: frozenset(needs[option])):
            settings = search.cheapest(alike)
            easier = [self.rate(option) for option in needs if needs[option] < needs[settings]]
            if self.rate(settings) > WORTH_A_CHANGE * max(easier, default=0):
                gain = self.rate(settings) / self.rate(search.baseline)
                rows.append(
                    (self._arguments(settings), gain, " ".join(search.conditions(settings)))
                )
        if not search.can_fork and safety.MAIN_GUARD in search.conditions(Settings(1)):
            condition = safety.MAIN_GUARD.partition(" This was")[0] + " Then tune again."
            rows.append(({"num_workers": 1}, math.nan, condition))
        frame = pd.DataFrame(rows, columns=["settings", "gain", "condition"])
        return frame.astype({"gain": float}).sort_values("gain", ascending=False, ignore_index=True)

    @property
    def results(self) -> Results:
        """The trials, each an ordinary run."""
        return Results(trial.run for trial in self.search.trials)

    def rate(self, settings: Settings) -> float:
        """Return samples per second. A first trial may have been lucky, so repeats count in its place."""
        again = [t.rate for t in self.search.of(settings) if t.confirms and not t.failure]
        return statistics.mean(again) if again else self.search.rate(settings)

    def for_programs(self) -> dict[str, Any]:
        """Return what `--json` writes. It leaves out the command, which may hold secrets."""
        search = self.search
        trials = [
            {
                "settings": trial.settings._asdict(),
                "samples_per_s": None if trial.failure else trial.rate,
                "memory_mib": trial.memory_mib,
                "failure": trial.failure,
            }
            for trial in search.trials
        ]
        return {
            "loader": "".join(search.held.lines[:1]),
            "best": self.best,
            "changed": search.choice() != search.baseline,
            "gain": self.gain,
            "gain_range": self.gain_range,
            "memory_mib": search.memory_mib(search.choice()),
            "further": self.further.to_dict("records"),
            "unfinished": self.unfinished,
            "new_files": self.new_files,
            "trials": trials,
        }

    def draw(self, ax: Axes | None = None) -> Axes:
        return picture.draw(self.search, self.rate, self.ceiling, ax)

    def _spread(self, settings: Settings) -> float:
        rates = [trial.rate for trial in self.search.of(settings) if not trial.failure]
        return max(abs(rate / self.rate(settings) - 1) for rate in rates)

    def _arguments(self, settings: Settings) -> dict[str, Any]:
        """Return settings as a DataLoader takes them. A default is left out, unless today's differs."""
        held = self.search.held
        usual = Settings._field_defaults
        found = {k: v for k, v in settings._asdict().items() if k in held.settings}
        found = {k: v for k, v in found.items() if {v, held.settings[k]} != {usual.get(k)}}
        if settings.start_method and safety.FORK in self.search.conditions(settings):
            found["multiprocessing_context"] = settings.start_method
        if not settings.num_workers and held.settings["num_workers"]:  # torch refuses these then.
            found |= held.without_workers
            if "prefetch_factor" in found or terms.is_named(held, "prefetch_factor"):
                found["prefetch_factor"] = None
        return found

    def _blocks(self, show_command: bool = True) -> Iterator[Block]:
        yield block("heading", self._answer(show_command), "good")
        yield block("notice", " ".join(self._evidence()), "good")
        for text in self._further():
            yield block("notice", text, "note")
        yield embedding.block(Tuning.draw, self)
        yield folded("The trials", [table(self._table(), index=False)])
        yield small_print(list(self._remarks()), "quiet")

    def _answer(self, show_command: bool) -> str:
        """Return the first line: what to run, set or keep."""
        search = self.search
        command = self.command
        choice = search.choice()
        where = "".join(search.held.lines[:1])
        lead = f"Best so far ({self.unfinished}). " if self.unfinished else ""
        if choice == search.baseline:
            unless = ", unless you make a change from below" if len(self.further) else ""
            return f"{lead}Keep what you have{unless}: `{choice}`."
        if command and show_command:
            return f"{lead}Run: `{command if isinstance(command, str) else watch.join(command)}`"
        if choice != search.choice(pasted=True):
            return f"{lead}Set `{search.computed_from}` to {choice.num_workers}, where it gets its value."
        at = f" at {where}" if where and self.given else ""
        return f"{lead}Give the DataLoader{at} these settings: `{_written(self.best)}`"

    def _evidence(self) -> Iterator[str]:
        """Yield sentences on the gain, the memory, and what still limits the speed."""
        search = self.search
        low, high = self.gain_range
        choice = search.choice()
        baseline = search.baseline
        if choice == baseline:
            yield f"It gave {self.rate(baseline):,.0f} samples a second."
        else:
            yield (
                f"That is {self.gain:.2f} times today's speed (likely {low:.2f} to {high:.2f}): "
                f"{self.rate(choice):,.0f} samples a second against {self.rate(baseline):,.0f}, "
                "measured with an imitated step."
            )
            yield from search.conditions(choice, pasted=True)
        if memory := search.memory_mib(choice):
            change = (
                f", against {search.memory_mib(baseline):,.0f} today" if choice != baseline else ""
            )
            over = (
                "Nothing that was tried fits the limit of"
                if memory > search.limit_mib
                else "The limit is"
            )
            yield f"With full queues the job takes {in_mib(memory)}{change}."
            yield f"{over} {in_mib(search.limit_mib)} ({self.limit})."
        trial = search.latest(choice)
        waiting = 1 - self.rate(choice) / self.ceiling
        if waiting > 0.15 and search.step_s > 0.001 and not self.unfinished:
            yield f"Training still loses {waiting:.0%} of its time to the loader."
            if search.cores_are_full(trial):
                yield f"More workers will not help: the job keeps its {counted(search.cores, 'core')} busy."
            yield slow_lines(trial.lines)

    def _further(self) -> Iterator[str]:
        """Yield a paragraph for each setting that gains more, with its condition."""
        for settings, gain, condition in self.further.itertuples(index=False):
            speed = (
                "could not be measured"
                if math.isnan(gain)
                else f"gave {gain:.2f} times today's speed"
            )
            yield f"`{_written(settings)}` {speed}, but has a condition. {condition}"

    def _table(self) -> pd.DataFrame:
        """Return the trials as a table of text."""
        search = self.search
        rows: list[tuple[Any, ...]] = []
        for trial in search.trials:
            roles = {
                "today": trial.settings == search.baseline,
                "chosen": trial.settings == search.choice(),
                "has a condition": bool(search.conditions(trial.settings)),
                "over the limit": (trial.memory_mib or 0) > search.limit_mib,
            }
            role = ", ".join(name for name, holds in roles.items() if holds)
            name = f"{trial.settings} (again)" if trial.confirms else str(trial.settings)
            if trial.failure:
                rows.append((name, None, None, "failed"))
            else:
                rows.append((name, trial.rate, trial.memory_mib, role))
        frame = pd.DataFrame(rows, columns=["settings", "samples/s", "MiB", ""], dtype=object)
        return frame.map(number)

    def _remarks(self) -> Iterator[str]:
        """Yield what else a reader should know, such as failed trials and new files."""
        search = self.search
        held = search.held
        choice = search.choice()
        first = search.trials[0]
        yield from (
            f"With {trial.settings}: {trial.failure}" for trial in search.trials if trial.failure
        )
        yield from about_files(self.undone)
        if choice.num_workers != search.baseline.num_workers:
            order = " A stream is shared out by worker, so its order changes too."
            text = "Workers are seeded by their number, so the dataset's random draws will change."
            yield text + (order if first.loaders[0].stream else "")
        if self.results.summary["busy"].any():
            yield "The machine was busy with other work. Tune again when it is quiet."
        if not held.trains and self.given:
            yield "No model was seen to train on this loader. For another, use --loader-at."
        if not held.on_gpu:
            yield "pin_memory was left as it is, since the job used no GPU."
        step = duration(search.step_s) if search.step_s > 1e-5 else "no time"
        yield (
            f"A step takes {step} for each batch. {counted(len(search.trials), 'trial')} "
            f"took {self.seconds:,.0f} s. The choice is the cheapest within {1 - CLOSE:.0%} of the fastest."
        )


def _written(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def about_files(undone: Undone) -> Iterator[str]:
    """Yield what the user must know about the script's files."""
    if undone.new:
        names = [str(path).removeprefix(f"{Path.cwd()}{os.sep}") for path in undone.new]
        yield f"The script made {listed(names)}. Remove what a real run should not find."
    if undone.replaced:
        yield (
            "The files that it changed are put back. In case another job wrote to them meanwhile, "
            f"what they held at the end is in {undone.replaced}."
        )
