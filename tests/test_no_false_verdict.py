"""Healthy jobs raise no alarm, and what could not be seen is never called clean or fixed."""

import sys

import pytest
from helpers import CASES, ROOT, busy_machine, full, only, problems, torchrun, write

import labkit

TRUTHS = ROOT / "tests/truths"


def watch(source, *arguments):
    return labkit.watch([sys.executable, write("job.py", source), *arguments])


@pytest.mark.saved
def test_separate_trainings_may_be_seeded_alike():
    results = labkit.watch([sys.executable, TRUTHS / "seeded_searches.py"])
    only(results)
    assert results.findings.empty


@pytest.mark.saved
@pytest.mark.parametrize(
    ("how", "severities"),
    [
        ("tensor parallel", ["note"]),
        pytest.param("columns by hand", ["note"], marks=full),
        pytest.param("DDP within each rank's own group", [], marks=full),
        ("averaged by hand", ["problem"]),
    ],
)
def test_the_same_batches_are_a_problem_only_for_copies_of_one_model(how, severities):
    results = labkit.watch([*torchrun(), TRUTHS / "same_batches.py", how])
    only(results)
    assert list(results.findings.query("code == 'duplicate-samples'")["severity"]) == severities


@pytest.mark.saved
@pytest.mark.parametrize(
    ("kind", "limit", "fits"),
    [pytest.param("deque", 5000, True, marks=full), ("own", 5000, True), ("deque", 10**9, False)],
)
def test_a_buffer_with_a_limit_is_a_problem_only_if_that_does_not_fit(kind, limit, fits):
    results = labkit.watch([sys.executable, TRUTHS / "replay_buffer.py", kind, limit])
    (found,) = results.findings.itertuples()
    assert f"It stops at {limit:,}" in found.message
    assert (found.severity == "note", "At that rate" not in found.message) == (fits, fits)


READS = """
    import sys, time
    from torch.utils.data import DataLoader

    samples, workers, how, read_s = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], float(sys.argv[4])

    class Rows:
        def __len__(self):
            return samples
        def __getitem__(self, index):
            until = time.thread_time() + read_s
            while how == "computes" and time.thread_time() < until:
                pass
            time.sleep(read_s if how == "waits" else 0)
            return index

    method = "fork" if workers else None
    for _ in DataLoader(Rows(), 4, num_workers=workers, multiprocessing_context=method):
        if not sys.argv[5:]:
            time.sleep(0.02)
"""


@full
@pytest.mark.parametrize(
    ("arguments", "slow"),
    [
        ((1200, 2, "computes", 0.004), False),
        ((1200, 0, "computes", 0.001), False),
        ((2000, 2, "waits", 0.003, "no step"), False),
        ((160, 1, "computes", 0.03), True),
        ((160, 1, "waits", 0.05), True),
    ],
)
def test_on_a_busy_machine_only_a_loader_that_is_slow_anyway_is_a_bottleneck(arguments, slow):
    with busy_machine():
        results = watch(READS, *arguments)
    assert list(problems(results)["code"]) == ["loader-bottleneck"] * slow


@pytest.mark.saved
def test_a_slow_loader_on_fewer_samples_is_not_fixed_and_no_faster_than_its_workers():
    before = watch(READS, 400, 4, "waits", 0.05)
    assert list(problems(before)["code"]) == ["loader-bottleneck"]
    for samples in (16, 32):
        after = watch(READS, samples, 4, "waits", 0.05)
        assert "Not checked this time" in repr(labkit.report(before, after))
        assert 60 < after.value("samples_per_s") <= 80
    quick = watch(READS, 400, 4, "waits", 0.001)
    assert "Fixed: loader-bottleneck" in repr(labkit.report(before, quick))


@pytest.mark.saved
def test_a_leak_that_had_less_time_to_show_is_not_fixed():
    source = """
        import sys, time
        from torch.utils.data import DataLoader

        kept = []
        for _ in DataLoader(range(int(sys.argv[1]))):
            kept.append(b"x" * (200_000 + len(kept)))
            time.sleep(0.002)
        """
    report = repr(labkit.report(watch(source, 800), watch(source, 50)))
    assert "Not checked this time (the second run had a smaller dataset): memory-grows" in report


STREAM = """
    import random, sys
    import numpy as np, torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            for key in {keys}:
                yield key + {noise}

    list(torch.utils.data.DataLoader(Stream(), 10, num_workers=2, multiprocessing_context="fork"))
"""


@pytest.mark.saved
def test_a_replayed_stream_is_fixed_by_a_split_and_not_by_noise():
    before = watch(STREAM.format(keys="range(200)", noise=0))
    for keys, noise, words in (
        ("range(worker.id, 200, 2)", "0", "Fixed: duplicate-samples"),
        ("range(200)", "random.random()", "look different): duplicate-samples"),
        ("range(200)", "np.random.default_rng().normal()", "look different): duplicate-samples"),
    ):
        assert words in repr(labkit.report(before, watch(STREAM.format(keys=keys, noise=noise))))


HOLDS = """
    import os, random, sqlite3, types
    from torch.utils.data import DataLoader

    class Rows:
        def __init__(self):
            self.held = {held}
        def __len__(self):
            return 200
        def __getitem__(self, index):
            return {read}

    options = dict(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
    loader = DataLoader(Rows(), 5, **options)
    list(loader), list(loader)
"""
INHERITED = {"repeated-randomness", "shared-file-offset", "shared-connection", "stale-workers"}


@pytest.mark.parametrize(
    ("held", "read", "unchecked"),
    [
        ("1", "index", set()),
        ("sqlite3.connect(':memory:')", "index", INHERITED - {"stale-workers"}),
        ("os.open(__file__, os.O_RDONLY)", "len(os.read(self.held, 1))", {"shared-file-offset"}),
        pytest.param(
            "[random.Random(0) for _ in range(200)]",
            "self.held[index].random()",
            INHERITED - {"shared-connection"},
            marks=full,
        ),
        pytest.param(
            "[[[] for _ in range(64)] for _ in range(64)]", "index", INHERITED, marks=full
        ),
    ],
)
def test_what_the_probe_cannot_look_into_is_not_checked(held, read, unchecked):
    results = watch(HOLDS.format(held=held, read=read))
    assert results.unchecked().keys() & INHERITED == unchecked


def test_a_generator_that_is_first_used_late_is_found():
    results = watch(
        HOLDS.format(held="random.Random(0)", read="index > 150 and self.held.random()")
    )
    assert list(problems(results)["where"]) == ["dataset.held"]


@full
def test_ranks_with_datasets_of_their_own_are_not_called_free_of_duplicates():
    source = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import group, torch
        rank = group.join()
        list(torch.utils.data.DataLoader(torch.arange(100) + 10 * rank, 5))
        torch.distributed.barrier()
        """
    unchecked = labkit.watch([*torchrun(), write("job.py", source), CASES]).unchecked()
    assert "datasets differ" in unchecked["duplicate-samples"]
    assert "missing-samples" in unchecked


def test_after_a_crash_the_first_line_and_the_next_step_are_about_it():
    source = """\
        from torch.utils.data import DataLoader

        list(DataLoader(range(100)))
        {}["secret"]
        """
    report = repr(watch(source))
    assert "the run crashed (exit code 1) with KeyError at job.py:4" in report.splitlines()[0]
    assert "Next: mend the crash. Start from its KeyError at job.py:4" in report
    assert "labkit tune" not in report


def test_batches_count_in_whatever_form_the_sampler_gives_them():
    source = """
        import numpy as np, torch
        from torch.utils.data import DataLoader

        rows, spans = torch.arange(60), [range(start, start + 6) for start in range(0, 60, 6)]
        for form in (lambda span: span, tuple, set, np.array, iter):
            list(DataLoader(rows, batch_sampler=[form(span) for span in spans], num_workers=form is set))
            rows = rows.clone()
        list(DataLoader(rows, None, sampler=[slice(span.start, span.stop) for span in spans]))
        """
    assert list(watch(source).epochs["samples"]) == [60] * 6
