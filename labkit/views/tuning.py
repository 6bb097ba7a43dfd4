"""A tuning as text and as HTML: the answer first, then the evidence and what to know."""

from collections.abc import Iterator

import pandas as pd

from labkit import host, plot
from labkit.analysis.findings.bottleneck import slow_lines
from labkit.analysis.labels import number
from labkit.analysis.tuning.outcome import Outcome
from labkit.analysis.tuning.search import CLOSE, Search
from labkit.analysis.tuning.trial import Trial
from labkit.probe import own_job
from labkit.text import counted
from labkit.views import html


def progress_line(trial: Trial, search: Search | None) -> str:
    if search is None or not any(trial is done for done in search.trials):
        count = len(search.trials) if search else 0
        doing = "measuring again" if trial.confirms else "trying" if count else "today's"
        return f"Trial {count + 1}: {doing} {trial.settings} ..."
    if trial.failure or not trial.speed:
        return f"  {trial.failure}"
    speed = trial.speed
    return (
        f"  {speed.samples_per_s:,.0f} samples a second, waiting {speed.wait_share:.0%} of the time"
    )


class Tuning(Outcome):
    """What `labkit.tune` found: `best`, `gain`, `gain_range`, `ceiling` and `results`."""

    def __repr__(self) -> str:
        answer, *evidence = self._answer()
        table = self._table().to_string(index=False)
        return "\n\n".join([answer, " ".join(evidence), table, "\n".join(self._remarks())])

    def _repr_html_(self) -> str:
        answer, *evidence = self._answer()
        return html.render(
            "tuning",
            answer=answer,
            evidence=" ".join(evidence),
            table=self._table(),
            remarks=list(self._remarks()),
            pictures=[html.picture(plot.tuning, self)],
        )

    def _answer(self) -> Iterator[str]:
        search = self.search
        choice, today, where = search.choice(), search.today, search.loader.where
        loader = (
            f"the DataLoader at {where}"
            if where and not own_job.is_place(where)
            else "the DataLoader"
        )
        lead = f"Best so far ({self.unfinished}). " if self.unfinished else ""
        memory, before = search.memory_mib(choice), search.memory_mib(today)
        if choice == today:
            yield f"{lead}Keep what you have: `{today}`."
            yield f"It gave {self.rate(today):,.0f} samples a second."
            if len(search.usable()) > 1:
                yield "Nothing that was tried is over 3% faster, or cheaper and as fast."
        else:
            arguments = ", ".join(f"{name}={value!r}" for name, value in self.best.items())
            low, high = self.gain_range
            yield f"{lead}Give {loader} these settings: `{arguments}`"
            yield (
                f"That is {self.gain:.2f} times today's speed (likely {low:.2f} to {high:.2f}): "
                f"{self.rate(choice):,.0f} samples a second against {self.rate(today):,.0f}."
            )
        if memory:
            change = f", against {before:,.0f} today" if before and choice != today else ""
            yield f"With full queues the job takes {memory:,.0f} MiB{change}."
            over = (
                "Nothing that was tried fits the limit of"
                if memory > search.limit_mib
                else "The limit is"
            )
            yield f"{over} {search.limit_mib:,.0f} MiB ({self.limit})."
        yield from self._still_waits()

    def _still_waits(self) -> Iterator[str]:
        search, trial = self.search, self.chosen
        assert trial.speed
        if trial.speed.wait_share < 0.15 or trial.speed.step_s < 0.001 or self.unfinished:
            return
        yield f"Training still waits {trial.speed.wait_share:.0%} of its time."
        if trial.keeps_up and not (trial.effort and trial.effort.has_rare_slow):
            yield "More workers will not help: they keep up, and the time goes to taking their batches."
            return
        if search.cores_are_full(trial):
            yield f"More workers will not help: the job keeps its {counted(search.cores, 'core')} busy."
        elif trial.settings.num_workers >= search.most_workers() and search.loader.handles:
            yield (
                f"More workers were not tried, since they would share {search.loader.handles[0]}. "
                "Open that in each worker, and tune again."
            )
        elif trial.settings.num_workers >= search.most_workers() and search.loader.stream:
            yield (
                "More workers would each replay the whole stream. Split it with "
                "torch.utils.data.get_worker_info(), and tune again."
            )
        elif (trial.full_mib or 0) > 0.7 * search.limit_mib:
            yield "More workers would not fit."
        else:
            yield "More workers were no faster here."
        yield slow_lines(trial.lines)

    def _table(self) -> pd.DataFrame:
        rows = [
            {
                "settings": f"{trial.settings}{' (again)' * trial.confirms}",
                "samples/s": trial.speed.samples_per_s if trial.speed else None,
                "waiting": f"{trial.speed.wait_share:.0%}" if trial.speed else None,
                "MiB": trial.full_mib,
                "": "failed" if trial.failure else self._role(trial),
            }
            for trial in self.search.trials
        ]
        return pd.DataFrame(rows, dtype=object).map(number)

    def _role(self, trial: Trial) -> str:
        roles = {
            "today": trial.settings == self.search.today,
            "chosen": trial.settings == self.search.choice(),
            "over the limit": (trial.full_mib or 0) > self.search.limit_mib,
        }
        return ", ".join(role for role, holds in roles.items() if holds)

    def _remarks(self) -> Iterator[str]:
        search, trial = self.search, self.chosen
        choice, today = search.choice(), search.today
        yield from (f"With {one.settings}: {one.failure}" for one in search.trials if one.failure)
        if choice.num_workers != today.num_workers:
            order = (
                " A stream is shared out by worker, so its order changes too."
                * search.loader.stream
            )
            yield f"Workers are seeded by their number, so the dataset's random draws will change.{order}"
        if choice.num_workers and not today.num_workers:
            yield (
                "Workers read copies of the dataset. What reading changes in it, such as a cache or a "
                "position, is then lost when they end."
            )
        if choice.persistent_workers > today.persistent_workers:
            yield (
                "Persistent workers keep the dataset as it was when they started, and never see a later "
                "change to it. They are not seeded anew in each epoch, so the random draws change."
            )
        assert trial.speed
        slow_start = trial.speed.first_batch_s > 1 and trial.start_method not in (None, "fork")
        if slow_start and host.system.can_warm:
            yield (
                f"The first batch took {trial.speed.first_batch_s:.1f} s under {trial.start_method}. "
                'multiprocessing_context="fork" starts workers sooner, but was not tried: a forked '
                "worker cannot use CUDA, and can hang on a lock that another thread held."
            )
        if self.gain_range[1] > 1.2 * self.gain:
            yield "The repeats disagree, so the machine may have been busy. Tune again when it is quiet."
        if not search.on_gpu:
            yield "pin_memory was left as it is, since the job used no GPU."
        yield (
            f"{counted(len(search.trials), 'trial')} and {counted(self.launches, 'start')} took "
            f"{self.seconds:,.0f} s. The choice is the cheapest within {1 - CLOSE:.0%} of the fastest."
        )
