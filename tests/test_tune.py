"""`tune` on real scripts. They sleep rather than compute, so that the answers do not vary."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import LABKIT, full, torchrun, wait_for, write
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import labkit
from labkit.analysis.tables.waiting import Effort
from labkit.analysis.tuning.search import Search
from labkit.analysis.tuning.trial import Settings, Speed, Trial
from labkit.probe import events

SCRIPT = """
import json, os, signal, sys, time
import torch
import torch.distributed as dist
from torch.utils.data import *

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

class Slow(Dataset):
    epoch = 0
    def __len__(self):
        return {length}
    def __getitem__(self, index):
        time.sleep(0.036)
        {item}

class Stream(IterableDataset):
    def __iter__(self):
        first, readers = {share}
        for index in range(RANK + RANKS * first, {length}, RANKS * readers):
            time.sleep(0.036)
            yield index

def share():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)

if RANKS > 1:
    store = "file://" + os.environ["STORE"] + str(os.getppid())
    dist.init_process_group("gloo", store, rank=RANK, world_size=RANKS)
log = open(f"seen-{{RANK}}-{{os.getppid() if RANKS > 1 else os.getpid()}}", "w", buffering=1)
data = {data}
{top}
loader = DataLoader(data, 2, {options})
for epoch in range({epochs}):
    data.epoch = epoch
    for batch in loader:
        print(json.dumps([epoch, batch.tolist()]), file=log)
        time.sleep(0.02)
        {step}
    print(json.dumps([epoch, None]), file=log)
"""
PARTS = {"length": 10**5, "item": "return index", "share": "share()", "data": "Slow()"}
PARTS |= {"top": "", "options": "", "epochs": 1000, "step": ""}


def script(**parts):
    return write("train.py", SCRIPT.format(**PARTS | parts))


def tune(launcher=(sys.executable,), memory_mib=None, **parts):
    tuning = labkit.tune([*launcher, script(**parts)], memory_mib=memory_mib, seconds=150)
    assert tuning.unfinished is None
    return tuning


def seen():
    """For each launch and epoch: the samples of all ranks, and whether all finished it."""
    found = {}
    for file in sorted(Path().glob("seen-*")):
        for epoch, batch in map(json.loads, file.read_text().splitlines()):
            samples, ends = found.setdefault((file.name.split("-")[2], epoch), ([], []))
            samples += batch or []
            ends += [True] * (batch is None)
    return [(samples, len(ends)) for samples, ends in found.values()]


def test_it_finds_the_workers_in_one_launch_and_the_script_gets_each_batch_once(capfd):
    saving = "signal.signal(15, lambda *_: (time.sleep(0.3), open('saved', 'w'), os._exit(0)))"
    tuning = labkit.tune([sys.executable, script(top=saving)], out="out")
    assert tuning.best == {"num_workers": tuning.best["num_workers"]}
    assert 3 <= tuning.best["num_workers"] <= 5
    assert tuning.gain_range[0] <= tuning.gain <= tuning.gain_range[1]
    assert tuning.gain > 2
    ((samples, _),) = seen()
    assert samples == list(range(len(samples)))
    assert Path("saved").exists()
    assert capfd.readouterr().err.startswith("labkit: Your command will run for real")
    assert f"at train.py:34 these settings: `num_workers={tuning.best['num_workers']}`" in repr(
        tuning
    )
    assert "random draws will change" in tuning._repr_html_()
    trials = labkit.load("out").summary
    assert list(trials["num_workers"]) == list(tuning.results.summary["num_workers"])
    assert trials["num_workers"][0] == 0
    assert trials["peak_mib"].gt(100).all()
    assert Path("out/tuning.png").exists()
    assert labkit.plot.speed(tuning.results).get_lines()


@full
@pytest.mark.parametrize("in_order", [True, False])
def test_ranks_keep_their_shares_through_every_change(in_order):
    tuning = tune(
        torchrun(),
        length=400,
        options=f"sampler=DistributedSampler(data), num_workers=1, in_order={in_order}",
        step="dist.barrier()",
    )
    assert tuning.results.value("ranks") == 2
    assert tuning.best["num_workers"] >= 3
    whole = [samples for samples, ends in seen() if ends == 2]
    assert whole
    assert all(sorted(samples) == list(range(400)) for samples in whole)


@full
@pytest.mark.parametrize("length", [96, 10**6])
def test_a_split_stream_changes_workers_only_between_passes(length):
    tuning = tune(torchrun(), data="Stream()", length=length)
    assert tuning.best["num_workers"] >= 3
    assert "its order changes too" in repr(tuning)
    for samples, ends in seen():
        assert len(set(samples)) == len(samples)
        assert ends < 2 or len(samples) == length


@pytest.mark.parametrize(
    "share", [pytest.param("0, 1", marks=full), "get_worker_info() and 0 or 0, 1"]
)
def test_a_stream_that_does_not_split_itself_is_never_replayed(share):
    tuning = tune(data="Stream()", share=share, length=60)
    assert tuning.best["num_workers"] <= 1
    assert "would each replay the whole stream" in repr(tuning)
    assert all(samples == list(range(len(samples))) for samples, _ in seen())


def test_a_trial_that_fails_is_a_result_and_loses_no_batch():
    tuning = tune(item="return index if share()[1] < 2 or index % 20 else 1 / 0")
    failed = tuning.results.where(status="failed").summary
    assert set(failed["error"]) == {"ZeroDivisionError at train.py:15"}
    assert tuning.best == {"num_workers": 1}
    ((samples, _),) = seen()
    assert samples == list(range(len(samples)))


@full
def test_what_the_scripts_own_signal_handler_raises_reaches_it():
    top = "signal.signal(signal.SIGALRM, lambda *_: [][0])"
    step = "len(multiprocessing.active_children()) and signal.setitimer(signal.ITIMER_REAL, 1e-3)"
    parts = {"item": "get_worker_info() and time.sleep(0.3); return index"}
    tuning = tune(top=f"import multiprocessing; {top}", step=step, **parts)
    assert all(
        "IndexError" in text for text in tuning.results.where(status="failed").summary["error"]
    )
    assert tuning.launches > 1


def test_a_loader_with_an_iterator_of_its_own_is_refused_at_once():
    top = "class DataLoader(DataLoader): _get_iterator = lambda self: super()._get_iterator()"
    with pytest.raises(
        labkit.LabkitError, match="train.py:34 cannot be tuned: .*iterator of its own"
    ):
        tune(top=top)


@full
def test_a_trial_that_kills_the_script_is_a_result_too():
    tuning = tune(top="ME = os.getpid()", item="return index if share()[1] < 2 else os.kill(ME, 9)")
    assert len(tuning.results.where(status="failed")) >= 1
    assert tuning.best == {"num_workers": 1}


@full
def test_workers_that_outgrow_the_limit_are_not_chosen():
    grow = "self.kept = getattr(self, 'kept', None) or b'x' * 2**28 * bool(get_worker_info()); return index"
    alone = labkit.watch([sys.executable, script(length=40, epochs=1)]).value("peak_mib")
    tuning = tune(item=grow, memory_mib=alone + 680)
    assert tuning.best["num_workers"] == 2
    assert "outgrew the limit" in repr(tuning)


@full
@pytest.mark.parametrize("opened", ["early", "on first use"])
def test_forked_workers_never_share_an_open_file(opened):
    Path("numbers").write_text("".join(f"{number:08}" for number in range(10**5)))
    item = (
        "self.file = getattr(self, 'file', None) or open('numbers', 'rb', 0); "
        "self.file.seek(8 * index); time.sleep(0.001); return int(self.file.read(8))"
    )
    tuning = tune(item=item, top="data[0]" if opened == "early" else "")
    assert (tuning.best["num_workers"] == 1) == (opened == "early")
    assert ("share dataset.file" in repr(tuning)) == (opened == "early")
    assert all(samples == list(range(len(samples))) for samples, _ in seen())


@full
def test_persistent_workers_are_not_chosen_for_a_dataset_that_changes():
    options = "num_workers=1, worker_init_fn=lambda _: time.sleep(0.3)"
    tuning = tune(item="return self.epoch", length=24, options=options)
    assert "persistent_workers" not in tuning.best
    assert "changes its dataset between epochs" in repr(tuning)
    assert all(len(set(samples)) == 1 for samples, _ in seen())


@full
def test_persistent_workers_are_chosen_where_starting_is_the_cost():
    options = "num_workers=1, worker_init_fn=lambda _: time.sleep(0.3)"
    steady = tune(length=24, options=options, top="Slow.__setattr__ = lambda *_: None")
    assert steady.best["persistent_workers"]


@full
def test_the_loader_that_trains_is_tuned_and_not_one_that_is_read_first():
    top = "sum(1 for _ in DataLoader(Subset(data, range(20))))"
    tuning = tune(top=top, step="torch.ones(1, requires_grad=True).sum().backward()")
    assert tuning.search.loader.where == "train.py:34"


@full
def test_a_script_that_ends_soon_is_started_again():
    tuning = tune(length=80, epochs=1)
    assert tuning.launches > 1
    assert tuning.best["num_workers"] >= 3


def test_a_loader_takes_a_function_as_its_step():
    loader = DataLoader(range(10**5), 4)
    tuning = labkit.tune(loader, step=lambda batch: time.sleep(0.05 + 0 * len(batch)))
    assert tuning.best == {"num_workers": 0}
    assert tuning.gain == 1
    assert repr(tuning).startswith("Keep what you have")
    assert tuning.ceiling <= 4 / 0.05


def test_an_interrupt_gives_the_best_so_far():
    with open("log", "w") as log:
        command = [*LABKIT, "tune", "--", sys.executable, script()]
        tuner = subprocess.Popen(command, stdout=-1, stderr=log, text=True, start_new_session=True)
        wait_for(lambda: "Trial 3" in Path("log").read_text())
        tuner.send_signal(signal.SIGINT)
        answer = tuner.communicate(timeout=60)[0]
    assert "Best so far (it was interrupted). Give the DataLoader" in answer
    assert tuner.returncode == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [("print('hello')", "no torch DataLoader"), ("1 / 0", "failed before.*\n.*ZeroDivisionError")],
)
def test_a_script_with_nothing_to_tune_is_told_why(source, message):
    with pytest.raises(labkit.LabkitError, match=message):
        labkit.tune([sys.executable, write("train.py", source)])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (DataLoader([1]), {}, "Add step="),
        (DataLoader([1]), {"step": -1}, "from 0"),
        (["python"], {"step": 1}, "its own steps"),
        (["python"], {"memory_mib": 0}, "above 0"),
        (["python"], {"out": Path(__file__).parent}, "holds other files"),
        (DataLoader([1]), {"step": lambda x, y: None}, "one argument, the batch"),
        (Subset([1], [0]), {}, "Wrap it first"),
        (3, {}, "torch DataLoader"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(target, options, message):
    with pytest.raises(labkit.LabkitError, match=message):
        labkit.tune(target, **options)


def searched(period_s, on_gpu=False, served=64, **today):
    """A search over made-up trials, in which reading a batch takes 0.1 s of I/O."""
    about = events.Tunable(
        "", None, Settings(**today)._asdict(), False, None, False, False, [], None
    )
    search = Search(about, cores=16, limit_mib=1e6, shared_mib=None, on_gpu=on_gpu)
    trial = Trial(search.today)
    while trial:
        step_s, whole_s = period_s(trial.settings)
        trial.speed = Speed(1 / whole_s, 0, 1, 5, step_s, 1 - step_s / whole_s, 0, 1, 0.1, False)
        read_s = 0.1 * max(1, trial.settings.num_workers / served)
        trial.effort = Effort(10, 10 * read_s, 0, 0, read_s, 0, 0)
        search.trials.append(trial)
        trial = search.next()
    return search


@pytest.mark.quick
@pytest.mark.parametrize(
    ("pinned_s", "chosen"), [(0.01, Settings(10, pin_memory=True)), (0.02, Settings(5))]
)
def test_on_a_gpu_pinning_is_chosen_only_if_it_pays_and_then_gets_its_workers(pinned_s, chosen):
    def period_s(settings):
        step_s = pinned_s if settings.pin_memory else 0.02
        workers = settings.num_workers
        return step_s, max(step_s, 0.1 / workers) if workers else step_s + 0.1

    assert searched(period_s, on_gpu=True, num_workers=2).choice() == chosen


@pytest.mark.quick
@given(today=st.integers(0, 64), most=st.integers(1, 30), step_s=st.floats(0.003, 0.3))
def test_the_search_ends_near_the_best_also_where_storage_serves_only_some(today, most, step_s):
    def period_s(settings):
        workers = min(most, settings.num_workers)
        return step_s, max(step_s, 0.1 / workers) if workers else step_s + 0.1

    search = searched(period_s, served=most, num_workers=today)
    best_s = period_s(Settings(64))[1]
    assert period_s(search.choice())[1] <= best_s / 0.95
    needed = min(n for n in range(65) if period_s(Settings(n))[1] <= best_s / 0.97)
    assert search.choice().num_workers <= 1.5 * needed + 1
