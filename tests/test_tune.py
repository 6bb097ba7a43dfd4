"""`tune` on real scripts. They sleep rather than compute, so that the answers do not vary."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import LABKIT, full, torchrun, wait_for, write
from torch.utils.data import DataLoader, Subset

import labkit
from labkit.probe.tuning import messages
from labkit.tuning import terms
from labkit.tuning.search import Search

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
    for count, batch in enumerate(loader):
        print(json.dumps([epoch, batch.tolist()]), file=log)
        time.sleep(0.02)
        {step}
    print(json.dumps([epoch, None]), file=log)
"""
PARTS = {"length": 10**5, "item": "return index", "share": "share()", "data": "Slow()"}
PARTS |= {"top": "", "options": "", "epochs": 1000, "step": ""}


def script(**parts):
    return write("train.py", SCRIPT.format(**PARTS | parts))


def tune(launcher=(sys.executable,), arguments=(), memory_mib=None, **parts):
    command = [*launcher, script(**parts), *arguments]
    tuning = labkit.tune(command, memory_mib=memory_mib, seconds=150)
    assert tuning.unfinished is None
    return tuning


def seen():
    """The samples that each rank of each launch got."""
    logs = (
        map(json.loads, file.read_text().splitlines()) for file in sorted(Path().glob("seen-*"))
    )
    return [[sample for _, batch in log for sample in batch or []] for log in logs]


def condition(tuning, words):
    """The gain of the best entry in `further` whose condition has these words."""
    further = tuning.further[tuning.further["condition"].str.contains(words, regex=False)]
    assert len(further), repr(tuning)
    return further["gain"].max()


@pytest.mark.alone
def test_it_finds_the_workers_and_the_script_gets_only_its_own_batches(capfd):
    saving = "signal.signal(15, lambda *_: open('saved', 'w'))"
    tuning = labkit.tune([sys.executable, script(top=saving)], out="out")
    workers = tuning.best["num_workers"]
    assert tuning.best.keys() <= {"num_workers", "prefetch_factor"}
    assert tuning.command is None
    assert 4 <= workers <= 8
    assert tuning.gain_range[0] <= tuning.gain <= tuning.gain_range[1]
    assert tuning.gain > 3
    (samples,) = seen()
    assert samples == list(range(len(samples)))
    assert not Path("saved").exists()
    assert "tracking server" in capfd.readouterr().err.splitlines()[0]
    assert f"at train.py:34 these settings: `num_workers={workers}" in repr(tuning)
    assert "imitated step" in tuning._repr_html_()
    trials = labkit.load("out").summary
    assert list(trials["num_workers"]) == list(tuning.results.summary["num_workers"])
    assert trials["peak_mib"].gt(100).all()
    assert Path("out/tuning.png").exists()
    assert labkit.plot.speed(tuning.results).get_lines()

    tuning.results.save("trials")
    trial = labkit.load("trials").where(num_workers=workers)[0]
    assert (len(trial.workers), set(trial.processes["role"])) == (workers, {"rank", "worker"})
    assert trial.lines["where"][0] == "train.py:14"
    assert trial.summary["dataset"].isna().all()


@full
@pytest.mark.parametrize(
    ("data", "options"),
    [("Slow()", "sampler=DistributedSampler(data), num_workers=1"), ("Stream()", "")],
)
def test_all_ranks_are_held_and_read_at_once(data, options):
    step = "time.sleep(0.3 * (count == 9 and RANK)); dist.barrier()"
    tuning = tune(torchrun(), data=data, options=options, step=step)
    assert set(tuning.results.summary["ranks"]) == {2}
    assert tuning.best["num_workers"] >= 3
    first, second = seen()
    assert (len(first), set(first) & set(second)) == (len(second), set())


OPENS = "self.file = getattr(self, 'file', None) or open('numbers', 'rb', 0)"
READS = "{0}.seek(8 * index); time.sleep(0.001); return int({0}.read(8))"
SPOILED = {
    "an unsplit stream": ({"data": "Stream()", "share": "0, 1"}, 1, "Split the stream"),
    "a stream that only looks at its worker": (
        {"data": "Stream()", "share": "share()[1] * 0, 1"},
        1,
        "Split the stream",
    ),
    "a stream that drops a remainder": (
        {"data": "Stream()", "length": "61 // share()[1] * share()[1]"},
        1,
        "length of an epoch",
    ),
    "a long stream with a quota for each worker": (
        {
            "data": "Stream()",
            "top": "import itertools; whole = Stream.__iter__\n"
            "Stream.__iter__ = lambda self: itertools.islice(whole(self), 5000)",
        },
        1,
        "too long to count",
    ),
    "a stream that moves on": (
        {"data": "Stream()", "share": "share(); self.position = 1"},
        0,
        "dataset.position",
    ),
    "an open file": (
        {"item": f"{OPENS}; {READS.format('self.file')}", "top": "data[0]"},
        1,
        "Open dataset.file in each worker",
    ),
    "a file in a cache": (
        {
            "item": READS.format("opened()"),
            "top": "import functools; opened = functools.cache(lambda: open('numbers', 'rb', 0))",
        },
        1,
        "in each worker, on first use",
    ),
    "a database": (
        {"top": "import sqlite3; data.rows = sqlite3.connect(':memory:')"},
        0,
        "Open dataset.rows in each worker",
    ),
    "a generator of its own": (
        {
            "item": "return self.noise.random()",
            "top": "import random; data.noise = random.Random(0)",
        },
        0,
        "Seed dataset.noise",
    ),
    "samples that depend on the worker": (
        {"item": "return index + share()[0]"},
        1,
        "other samples",
    ),
    "a change in mid-epoch": ({"step": "data.level = count", "top": "data.level = 0"}, 0, "level"),
}


@pytest.mark.first_case_only
@pytest.mark.parametrize("name", SPOILED)
@pytest.mark.alone
def test_workers_that_would_spoil_the_data_are_offered_only_with_their_condition(name):
    parts, most, words = SPOILED[name]
    Path("numbers").write_text("".join(f"{number:08}" for number in range(10**5)))
    tuning = tune(**parts)
    assert tuning.best["num_workers"] == most
    assert condition(tuning, words) > 2
    assert words in repr(tuning)


@full
def test_a_file_that_is_opened_on_first_use_stands_in_the_way_of_nothing():
    Path("numbers").write_text("".join(f"{number:08}" for number in range(10**5)))
    assert tune(item=f"{OPENS}; {READS.format('self.file')}").best["num_workers"] >= 3


@full
def test_workers_are_not_spawned_for_a_script_without_a_main_guard():
    tuning = tune(top="torch.multiprocessing.set_start_method('spawn')")
    assert (tuning.best, len(seen())) == ({"num_workers": 0}, 1)
    assert condition(tuning, "__main__") > 2


@full
def test_persistent_workers_are_offered_and_never_chosen():
    tuning = tune(length=24, options="num_workers=1, worker_init_fn=lambda _: time.sleep(0.5)")
    assert "persistent_workers" not in tuning.best
    assert condition(tuning, "Persistent workers") > 1.5 * tuning.gain


@full
def test_no_workers_come_with_all_that_torch_would_refuse():
    top = "Slow.__getitem__ = lambda _, index: torch.ones(1)"
    options = "num_workers=4, timeout=30, prefetch_factor=2, persistent_workers=True"
    best = tune(top=top, options=options).best
    assert best["num_workers"] == 0
    DataLoader([1], **{**eval(f"dict({options})"), **best})


@full
def test_a_share_that_is_computed_from_a_flag_is_answered_by_the_command():
    top = (
        "import argparse; parser = argparse.ArgumentParser(); "
        "parser.add_argument('-j', '--workers', type=int, default=1); "
        "args = parser.parse_args(); quota = 2400 // args.workers; os.mkdir('my-run')"
    )
    parts = {"share": "quota * get_worker_info().id, 1", "length": "first + quota"}
    tuning = tune(data="Stream()", top=top, options="num_workers=args.workers", **parts)
    assert tuning.command[:3] == [sys.executable, "train.py", "--workers"]
    assert (int(tuning.command[3]) >= 3, tuning.best) == (True, {"num_workers": 1})
    assert repr(tuning).startswith("Run: `")
    assert "my-run" in repr(tuning)


WORKERS = {"names": ["-j", "--workers"], "dest": "workers", "value": 2}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "flags", "words", "changed"),
    [
        ("args.workers", [WORKERS], "-j 2 data", "-j 8 data"),
        ("args.workers", [WORKERS], "-b 2 -j2", "-b 2 -j8"),
        ("args.workers", [WORKERS], "--workers=2", "--workers=8"),
        ("args.workers", [WORKERS], "--work 2", "--work 8"),
        ("args.workers", [WORKERS], "-b 2 rest", "--workers 8 -b 2 rest"),
        ("args.workers", [WORKERS | {"from_end": 1}], "fit rest", "fit --workers 8 rest"),
        ("cfg.data.num_workers", [], "lr=2 data.num_workers=2", "lr=2 data.num_workers=8"),
        ("cfg.data.num_workers", [], "lr=2", "lr=2 data.num_workers=8"),
        ("count", [], "--val-workers 2 --num-workers 2", "--val-workers 2 --num-workers 8"),
        ("2", [WORKERS], "-j 2", None),
        ("min(args.workers, 2)", [WORKERS], "-j 2", None),
        ("WORKERS", [], "-b 2", None),
    ],
)
def test_the_answer_goes_into_the_option_that_sets_the_workers(given, flags, words, changed):
    write("train.py", f"DataLoader(data, num_workers={given})")
    held = messages.Held.__new__(messages.Held)
    held.lines, held.folder, held.arguments = ["train.py:1"], ".", words.split()
    held.flags = [{"from_end": len(held.arguments), **flag} for flag in flags]
    held.settings, held.hydra = {"num_workers": 2}, given.startswith("cfg")
    command = terms.command_with(["python", "train.py", *held.arguments], held, {"num_workers": 8})
    assert (command and " ".join(command[2:])) == changed


@full
@pytest.mark.parametrize(
    "parts",
    [
        {"step": "time.sleep(5 * (count == 4))"},
        {"top": "class DataLoader(DataLoader): __iter__ = lambda self: self._get_iterator()"},
        {"top": "sum(1 for _ in DataLoader(Subset(data, range(40))))"},
        {"length": 40, "epochs": 1},
    ],
    ids=["a pause", "an iterator of its own", "another loader first", "a script that ends soon"],
)
def test_an_awkward_job_gets_the_same_answer(parts):
    tuning = tune(**parts)
    assert 3 <= tuning.best["num_workers"] <= 7
    assert "train.py:34" in repr(tuning)
    assert tuning.ceiling == pytest.approx(100, rel=0.1)


@full
def test_batches_that_are_taken_in_bursts_are_read_in_bursts():
    source = """
        import itertools, time, torch

        class Slow:
            def __len__(self):
                return 10**5
            def __getitem__(self, index):
                return time.sleep(0.04) or index

        batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=1))
        while burst := list(itertools.islice(batches, 8)):
            time.sleep(0.16)
        """
    tuning = labkit.tune([sys.executable, write("train.py", source)])
    assert tuning.rate(tuning.search.baseline) == pytest.approx(8 / (0.16 + 6 * 0.04), rel=0.1)
    assert tuning.gain == pytest.approx(2.3, rel=0.15)


@full
@pytest.mark.alone
def test_a_mapped_file_does_not_count_against_the_limit():
    top = (
        "import numpy; open('big', 'wb').truncate(2**30); data.big = numpy.memmap('big', mode='r')"
    )
    item = "return int(self.big[index % 32 * 2**25 :][: 2**25 : 4096].sum()) + index"
    tuning = tune(top=top, item=item, memory_mib=700)
    assert tuning.best["num_workers"] >= 3
    assert tuning.results.summary["peak_mib"].max() > 1000


def test_a_thread_that_reads_a_short_epoch_of_unknown_length_gets_all_of_it():
    source = """
        import threading, torch

        class Five:
            def __iter__(self):
                return iter(range(5))

        def read():
            loader = torch.utils.data.DataLoader(range(5), sampler=Five())
            open("read", "w").write(str([int(batch) for batch in loader]))

        threading.Thread(target=read).start()
        """
    with pytest.raises(labkit.LabkitError, match="Nothing was tried"):
        labkit.tune([sys.executable, write("train.py", source)])
    assert Path("read").read_text() == "[0, 1, 2, 3, 4]"


@full
def test_a_trial_that_fails_is_a_result():
    tuning = tune(item="return index if share()[1] < 2 or index % 20 else 1 / 0")
    failed = tuning.results.where(status="failed").summary
    assert set(failed["error"]) == {"ZeroDivisionError at train.py:15"}
    assert tuning.best == {"num_workers": 1}


@full
def test_a_trial_that_kills_the_script_ends_with_the_best_so_far():
    parts = {
        "top": "ME = os.getpid()",
        "item": "return index if share()[1] < 2 else os.kill(ME, 9)",
    }
    tuning = labkit.tune([sys.executable, script(**parts)])
    assert (tuning.unfinished, tuning.best) == ("the job failed during a trial", {"num_workers": 0})


@full
def test_workers_that_outgrow_the_limit_are_not_chosen():
    grow = "self.kept = getattr(self, 'kept', None) or b'x' * 2**28 * bool(get_worker_info()); return index"
    alone = labkit.watch([sys.executable, script(length=40, epochs=1)]).value("peak_mib")
    tuning = tune(item=grow, memory_mib=alone + 680)
    assert tuning.best["num_workers"] == 2
    assert "the limit" in repr(tuning).partition("samples/s")[2]


def test_a_loader_without_torchs_iterators_is_named_within_seconds():
    top = "class DataLoader(DataLoader): __iter__ = lambda self: map(torch.tensor, range(10**9))"
    with pytest.raises(labkit.LabkitError, match="train.py:34 cannot be tuned: it reads without"):
        tune(top=top)
    assert len(Path(next(Path().glob("seen-*"))).read_text().splitlines()) < 300


@full
def test_a_loader_takes_a_function_as_its_step():
    loader = DataLoader(range(10**5), 4)
    tuning = labkit.tune(loader, step=lambda batch: time.sleep(0.05 + 0 * len(batch)))
    assert tuning.best == {"num_workers": 0}
    assert tuning.gain == 1
    assert repr(tuning).startswith("Keep what you have")
    assert tuning.ceiling <= 4 / 0.05


def test_an_interrupt_gives_the_best_so_far():
    with open("log", "w") as log:
        command = [*LABKIT, "tune", "--json", "result.json", "--", sys.executable, script()]
        tuner = subprocess.Popen(command, stdout=-1, stderr=log, text=True, start_new_session=True)
        wait_for(lambda: "Trial 3" in Path("log").read_text())
        tuner.send_signal(signal.SIGINT)
        answer = tuner.communicate(timeout=60)[0]
    assert "Best so far (it was interrupted). Give the DataLoader" in answer
    assert tuner.returncode == 0
    result = json.loads(Path("result.json").read_text(), parse_constant=pytest.fail)
    assert (result["kind"], result["unfinished"]) == ("tuning", "it was interrupted")
    assert f"num_workers={result['best']['num_workers']}" in answer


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


@pytest.mark.quick
@pytest.mark.parametrize(("wait_share", "is_full"), [(0.02, True), (0.8, False)])
def test_workers_that_slow_a_threaded_step_have_filled_the_cores(wait_share, is_full):
    # These are from timm's train.py on two cores, with two workers and with one.
    step = messages.Step(burst=1, wall_s=0.045, cpu_s=0.09, crowded_s=0.3)
    search = Search(None, step, 2, 1000, None, can_fork=True, computed_from=None)
    measures = SimpleNamespace(wait_share=wait_share)
    trial = SimpleNamespace(period_s=0.24, cpu_s=0.2, ranks=1, measures=measures)
    assert search.cores_are_full(trial) == is_full
