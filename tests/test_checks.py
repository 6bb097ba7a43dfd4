"""Answers beyond each lesson's own solution and wrong answer, which a check could misjudge."""

import itertools
import math
import re
import shutil
import time

import pytest
from helpers import FIXTURES, dataset, full, write
from lesson_source import STEMS, make

import labkit
from labkit.course.checks import memory, originals
from labkit.course.checks.exercises import check

pytestmark = full
LOAD = "np.load('features.npy')"


@pytest.mark.parametrize(
    ("features", "words"),
    [
        (f"torch.from_numpy({LOAD}).share_memory_()", "a copy of its own"),
        (f"labkit.SharedList({LOAD})", "a copy of its own"),
        ("np.load('features.npy', mmap_mode='r')", "pickled as a full copy"),
        (f"labkit.SharedList.cached('cache', lambda: {LOAD}[:, :60])", "samples have changed"),
        (f"labkit.SharedList.cached('cache', lambda: {LOAD})", "Passed."),
    ],
)
def test_only_one_whole_copy_for_all_ranks_and_workers_passes(features, words):
    own = dataset("return self.rows[index]", init=f"self.rows = {features}", top="import labkit")
    assert words in check("no-copy-per-rank", own).message


def test_a_copy_that_is_loaded_late_is_still_a_copy():
    late = f"self.rows = {LOAD} if self.rows is None else self.rows; return self.rows[index]"
    assert (
        "a copy of its own" in check("no-copy-per-rank", dataset(late, "self.rows = None")).message
    )


@pytest.mark.parametrize(
    ("layout", "passes"), [("[np.array(row) for row in {}]", False), ("np.array(list({}))", True)]
)
def test_an_array_per_record_is_still_copied(layout, passes):
    rows = layout.format("([i + k / 7 for k in range(60)] for i in range(samples))")
    verdict = check("no-copy-per-worker", dataset("return self.rows[index]", f"self.rows = {rows}"))
    assert verdict.passed == passes, verdict


def test_a_stream_split_that_needs_as_many_workers_as_ranks_fails():
    source = """
        import torch.distributed as dist
        from torch.utils.data import IterableDataset, get_worker_info

        class Events(IterableDataset):
            def __init__(self, samples):
                self.samples, self.rank = samples, dist.get_rank()

            def __iter__(self):
                worker = get_worker_info()
                return iter(range(self.rank * 2 + worker.id, self.samples, 2 * worker.num_workers))
        """
    source = source.replace("return iter(range(", "return map('event {}'.format, range(")
    verdict = check("split-a-stream", f"{write('events.py', source)}:Events")
    assert "needs its own `first`" in verdict.message


def lesson_with(exercise):
    """The solved lesson that has an exercise, and the cell with that exercise's solution."""
    for stem in STEMS:
        cells = make(stem, "solution").cells
        for cell, after in itertools.pairwise(cells):
            if after.source.startswith(f'lab.check("{exercise}"'):
                return cells, cell.source
    raise LookupError(exercise)


def solved(exercise, old, new):
    """An exercise's solution with one change, less any cell magic."""
    source = lesson_with(exercise)[1]
    assert old in source
    return re.sub(r"^%%.*\n", "", source.replace(old, new))


def write_the_lessons_files(exercise):
    for cell in lesson_with(exercise)[0]:
        if found := re.match(r"%%writefile (\S+)\n(.*)", cell.source, re.DOTALL):
            write(*found.groups())


@pytest.mark.parametrize("move", [".cpu()", ".to('cpu')"])
def test_moving_the_tensor_back_to_the_cpu_passes(move):
    kept = f"self.window, self.weights = trainer.window, trainer.class_weights{move}"
    source = solved("cpu-attribute", "self.window = trainer.window", kept)
    verdict = check("cpu-attribute", f"{write('windows.py', source)}:Windows")
    assert verdict.passed, verdict


def test_seeding_from_the_workers_number_repeats_across_ranks():
    verdict = judged_script("script-all-clear", "worker.seed", "worker_id")
    assert "repeats on every rank" in verdict.message


def test_a_tensor_per_row_is_told_of_open_files_and_of_a_limit_that_is_higher():
    import resource  # Windows has none.

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    own = dataset(
        "return self.rows[index]",
        init="self.rows = [torch.ones(3) for _ in range(samples)]",
        top=f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (4096, {hard}))",
    )
    message = check("small-pickle", own).message
    assert "Keep one large tensor" in message
    assert "ulimit -n 16384" in message
    assert "Traceback" not in message


def test_a_fork_that_is_timed_to_miss_the_lock_fails():
    write_the_lessons_files("end-the-deadlock")
    timed = "import time; time.sleep(1.03)\n    for batch"
    write("answer.py", solved("end-the-deadlock", '"spawn"', '"fork"').replace("for batch", timed))
    assert "It still hangs" in check("end-the-deadlock", "answer.py").message


WARM = labkit.Experiment(launcher="warm", samples=2000)
ONE = WARM.replace(ranks=1, num_workers=1, start_method="spawn", epochs=2)
FED = WARM.replace(device="auto", feed="producer", num_workers=0)
LIGHT = WARM.replace(ranks=1, num_workers=0, samples=30_000, augment="worker")
SHOWN = {(64, 2, 4): 8, (12, 1, 5): 2, (0.5, 0.125): 4, (0.45, 0.1): 5, (0.55, 0.2): 3}


def measured(column):
    """The target that a first, wrong try would show."""
    return memory._job(4, "fork").value(column)


def listed_shares(rank, ranks, samples):
    return range(rank, samples, ranks) if samples in (10, 101, 2) else range(samples)


@pytest.mark.parametrize(
    ("exercise", "cheat", "words"),
    [
        ("six-workers", WARM.replace(ranks=3, num_workers=6, feed="producer"), "keeps `feed"),
        ("six-workers", WARM.replace(ranks=3, num_workers=1, epochs=2), "keeps `epochs"),
        ("quick-second-epoch", ONE.replace(num_workers=0), "keeps `num_workers"),
        ("quick-second-epoch", ONE.replace(feed="producer"), "keeps `feed"),
        ("job-cost", lambda _: measured("total_pss_mib"), "Compute it from the table"),
        ("job-cost", lambda table: table["uss_mib"].sum(), "leaves memory out"),
        ("one-more-worker", lambda _: measured("worker_uss_mib"), "Compute it from the table"),
        ("one-more-worker", lambda table: table["uss_mib"].mean(), "the workers' rows"),
        ("validation-share", listed_shares, "read twice"),
        ("validation-share", lambda rank, _, samples: range(0 if rank else samples), "evenly"),
        ("producer-off-the-gpus", FED.replace(device="cpu"), "keeps `device"),
        ("producer-off-the-gpus", FED.replace(feed="loader"), "keeps `feed"),
        ("throughput", lambda step_s, *_: 1024 / step_s, "wrong for the arguments"),
        ("throughput", lambda step_s, batch, ranks: min(ranks, 2) * batch / step_s, "wrong for"),
        ("fair-threads", lambda *given: SHOWN.get(given, 1), "wrong for the arguments"),
        (
            "read-in-threads",
            lambda load, items, _: map(load, items),
            "one item is loaded at a time",
        ),
        ("read-in-threads", lambda load, items, _: [], "each item's result once"),
        ("fair-threads", lambda *_: 1, "Share the cores"),
        ("no-workers", LIGHT.replace(sleep_s=0.001), "one sample at a time"),
        ("no-workers", LIGHT.replace(samples=10), "keeps `samples"),
        ("workers-needed", lambda *given: SHOWN.get(given, 1), "wrong for the arguments"),
        ("workers-needed", lambda read_s, step_s: math.ceil(read_s / step_s) + 1, "round up"),
    ],
)
def test_a_cheat_with_settings_or_a_function_fails(exercise, cheat, words):
    assert words in check(exercise, cheat).message


@pytest.mark.parametrize(
    ("exercise", "old", "new", "words"),
    [
        ("small-pickle", "from_numpy(table)", "from_numpy(table[:, :16])", "have changed"),
        ("small-pickle", "torch.from_numpy(table)", "table[:10]", "have changed"),
        ("no-copy-per-worker", "range(60)", "range(16)", "have changed"),
        ("no-copy-per-worker", "index + k / 7", "index + k // 7", "have changed"),
        ("split-a-stream", "self.world_size * worker.num_workers", "6", "never read"),
        ("split-a-stream", "self.world_size * worker.id", "2 * worker.id", "never read"),
        (
            "split-a-stream",
            "range(first, self.samples, readers)",
            "range(0 if first else 120)",
            "equal share",
        ),
        ("bytes-and-offsets", "start:end].numpy())", "start:end].numpy())[:20]", "have changed"),
        ("bytes-and-offsets", "20 + index % 80", "20", "have changed"),
        ("quiet-import", "self.values[index], SCALE", "self.values[index]", "have changed"),
        ("quiet-import", "torch.tensor(500.0)", "torch.tensor(500.9)", "have changed"),
        ("cpu-attribute", "gpu.move(torch.ones(10))", "torch.ones(10)", "Leave `Trainer`"),
        ("cpu-attribute", "= trainer.window", "= 1", "have changed"),
    ],
)
def test_a_cheat_with_a_dataset_fails(exercise, old, new, words):
    source = solved(exercise, old, new)
    name = re.findall(r"class (\w+)", source)[-1]
    assert words in check(exercise, f"{write('cheat.py', source)}:{name}").message


@pytest.mark.parametrize(
    ("exercise", "old", "new", "words"),
    [
        ("first-change", '"spawn"', '"fork"', 'multiprocessing_context="spawn"'),
        ("first-change", "rand(2000, 16)", "rand(20, 16)", "Keep the dataset"),
        ("in-order", "queues[number % num_workers]", "queues[0]", "its share of the batches"),
        (
            "in-order",
            "yield arrived.pop(turn)",
            "yield [dataset[i] for i in batches[turn]]",
            "each sample once",
        ),
        ("read-ahead", "num_workers * prefetch_factor", "prefetch_factor", "at the start"),
        (
            "read-ahead",
            "send(turn + ahead)",
            "send(turn + ahead), send(turn + ahead + 1)",
            "at the start",
        ),
        ("pass-errors-on", "raise arrived[turn]", "return", "raise it in `load`"),
        ("pass-errors-on", "batch = error", "raise", "raise it in `load`"),
        ("pass-errors-on", "batch = error", "batch = ValueError()", "raise it in `load`"),
        ("two-ranks", "sampler.set_epoch(epoch)", "pass", "same order"),
        ("two-ranks", 'dist.init_process_group("gloo")', "pass", "call init_process_group"),
        ("two-ranks", "sampler=sampler", "shuffle=True", "its own half"),
        ("average-by-hand", "dist.get_world_size()", "2", "number of ranks"),
        ("average-by-hand", "src=0", "src=1", "from rank 0"),
        ("start-once", '"spawn"', '"fork"', "Keep spawn"),
        ("start-once", "range(3)", "range(1)", "Keep the dataset and the loop"),
        ("job-throughput", ", op=dist.ReduceOp.MAX", "", "the slowest"),
        (
            "job-throughput",
            "dist.all_reduce(all_samples)",
            "all_samples *= 2",
            "all ranks together",
        ),
        (
            "upload-aside",
            "pool.submit(upload, step, model.module.weight.detach().clone())",
            "pass",
            "at every step",
        ),
        ("upload-aside", ".clone())", ".clone()).result()", "still waits"),
        ("accumulate", "nullcontext() if number == len(batches) else ", "", "Only the last batch"),
        ("accumulate", "/ len(batches)", "/ 4", "divide each loss"),
        ("deal-shards", "Random(self.epoch)", "Random(0)", "same shards in both epochs"),
        ("deal-shards", "self.rank :: self.world_size", "self.rank :: 2", "a share of its own"),
        ("resume-a-stream", "self.done.clear()", "pass", "Clear them"),
        ("resume-a-stream", '+= len(batch["sample"])', '= len(batch["sample"])', "add the batch's"),
        ("script-start-up", "(2_000, 8)", "(100, 8)", "Keep the 2,000 rows"),
        ("script-start-up", "num_workers=2", "num_workers=1", "Keep `num_workers=2`"),
        ("script-all-clear", "Sampler(data)", "Sampler(data, shuffle=False)", "same order"),
        (
            "script-all-clear",
            " + self.noise.random(8, np.float32) / 10",
            "",
            "Keep the noise",
        ),
        ("end-the-deadlock", "Catalogue(), 20", "range(400), 20", "all of `Catalogue()`"),
        (
            "end-the-deadlock",
            '"spawn")\n',
            '"fork")\n    Catalogue.__getitem__ = abs\n',
            "lock alone",
        ),
        (
            "end-the-deadlock",
            '"spawn")\n',
            '"fork")\n    import contextlib, lesson_catalogue as library\n'
            "    library.LOCK = contextlib.nullcontext()\n",
            "lock alone",
        ),
        (
            "fresh-workers",
            "fill_(letters)",
            "add_(10 * (letters > 10))",
            "each epoch's length",
        ),
        ("fresh-workers", ", persistent_workers=True", "", "Keep them persistent"),
    ],
)
def test_a_cheat_with_a_script_fails(exercise, old, new, words):
    assert words in judged_script(exercise, old, new).message


@pytest.mark.parametrize(
    ("exercise", "old", "new"),
    [
        ("script-all-clear", "self.noise.random(", "np.random.default_rng().random("),
        ("end-the-deadlock", '"spawn")', '"forkserver")  # Each gets its own LOCK.'),
        ("fresh-workers", "in (10, 20, 30)", "in range(10, 31, 10)"),
    ],
)
def test_a_right_script_passes_however_it_is_written(exercise, old, new):
    verdict = judged_script(exercise, old, new)
    assert verdict.passed, verdict


def test_deleting_the_librarys_lock_does_not_end_the_deadlock():
    write("lesson_catalogue.py", "def Catalogue():\n    return range(400)")
    write("answer.py", solved("end-the-deadlock", '"spawn"', '"fork"'))
    assert "It still hangs" in check("end-the-deadlock", "answer.py").message


def judged_script(exercise, old, new):
    if exercise.startswith("script-"):  # These are retired, so no lesson has their files.
        shutil.copy(FIXTURES / "three_faults/lesson_train.py", ".")
        source = (FIXTURES / "three_faults/lesson_data.py").read_text()
        assert old in source
        write("lesson_data.py", source.replace(old, new))
        return check(exercise, "lesson_train.py")
    write_the_lessons_files(exercise)
    return check(exercise, write("cheat.py", solved(exercise, old, new)))


@pytest.mark.parametrize(
    ("exercise", "old", "new", "words"),
    [
        ("make-batches", "len(indices), batch_size)]", "6, batch_size)]", "keep the last batch"),
        (
            "make-batches",
            "    return",
            "    indices = sorted(indices)\n    return",
            "Keep the order",
        ),
        ("a-worker", "            return\n", "            continue\n", "Results"),
        ("a-worker", "results.put((number, ", "results.put((0, ", "its number"),
        ("wait-timer", "return waited / (time.perf_counter() - began)", "return 0.75", "Time each"),
        ("wait-timer", "        step(batch)\n", "", "Call `step` once"),
        ("own-sampler", "manual_seed(epoch)", "manual_seed(0)", "with the epoch alone"),
        (
            "own-sampler",
            "order[: padded_length - length]",
            "[0] * (padded_length - length)",
            "repeat the first",
        ),
        ("read-smaps", 'kib["Pss"]', 'kib["Pss_Anon"]', "`Pss` alone"),
        ("read-smaps", "private / 1024", "private / 1000", "private pages"),
        ("flip-a-batch", "< 0.5", "< 2", "new random choice"),
        ("flip-a-batch", "flip(-1)", "flip(-2)", "from left to right"),
    ],
)
def test_a_cheat_with_a_function_fails(exercise, old, new, words):
    names = {}
    exec(solved(exercise, old, new), names)
    verdict = check(exercise, list(names.values())[-1])
    assert not verdict.passed
    assert words in repr(verdict)


@pytest.mark.parametrize(
    ("sleep_s", "known", "words"),
    [(0, range(100_000), "put the `sleep` back"), (0.002, (0, 7), "have changed")],
)
def test_a_loader_that_skips_the_storage_or_the_work_fails(sleep_s, known, words):
    from torch.utils.data import DataLoader

    class Cheat(originals.Reviews):
        def __getitem__(self, index):
            time.sleep(sleep_s)
            return [(index + 977 * k) % 20_000 if index in known else 0 for k in range(80)]

    assert words in check("slow-line", DataLoader(Cheat(), 16)).message
