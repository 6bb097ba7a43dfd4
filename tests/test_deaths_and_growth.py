import re
import sys

import pytest
from helpers import CASES, LABKIT, call, full, only, problems, torchrun, write
from known_cases import saved_file

import labkit

JOB = """\
    import collections, faulthandler, gc, os, resource, sys, time, weakref
    import numpy as np, psutil, torch
    from torch.utils.data import DataLoader

    class Own:
        kept = []
        def __len__(self):
            return {length}
        def __getitem__(self, index):
            {item}
            return index

    def main():
        own = Own()
        {start}
        for epoch in range({epochs}):
            for batch in loader:
                {step}
        {end}

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    main()
    """
LOADER = "loader = DataLoader(own, 10, num_workers=1, multiprocessing_context='fork')"
KEEP = "self.kept.append(np.ones(2**15))"


def job(item="pass", start=LOADER, step="time.sleep(0.01)", end="", length=1500, epochs=1):
    return [sys.executable, write("job.py", JOB.format(**locals()))]


def finding(results, code):
    (found,) = results.findings.query("code == @code").itertuples()
    return found


@pytest.mark.quick
def test_a_crash_has_its_signal_worker_samples_and_line_and_memory_is_not_blamed():
    results = labkit.load(saved_file("worker_segfault"))
    message = finding(results, "worker-killed").message
    assert re.fullmatch(
        r"Worker 1 of rank 0 was ended by SIGSEGV.*samples 410 to 419 at .*:25\.", message
    )
    assert "lack of memory" not in repr(results)


@pytest.mark.quick
def test_a_bus_error_is_blamed_on_shared_memory_only_where_that_is_the_cause():
    assert "/dev/shm" not in repr(labkit.load(saved_file("cut_file")))
    assert list(problems(labkit.load(saved_file("large_batches")))["code"]) == [
        "shared-memory-full"
    ]


def test_a_worker_that_the_kernel_kills_for_memory_gets_its_readings_and_the_limit(cgroup):
    inside = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]
    done = call([*inside, *LABKIT, "watch", "--", *job(KEEP, step="time.sleep(0.02)", length=9000)])
    assert "for lack of memory, as the kernel's own count shows" in done.stderr
    assert re.search(r"last readings were [\d, ]+ MiB.*cgroup v1 limit of 900 MiB", done.stderr)
    assert "PROBLEM memory-grows at dataset.kept" in done.stderr


def test_a_worker_that_exits_by_itself_has_its_code():
    found = finding(labkit.watch(job("index == 25 and os._exit(7)")), "worker-killed")
    assert found.message.endswith("exit code 7. It was reading samples 20 to 29.")


@pytest.mark.parametrize("script_fails", [False, True])
def test_a_crash_at_a_workers_exit_blames_no_sample_and_is_a_problem_only_if_the_script_fails(
    script_fails,
):
    script = f"""\
        import atexit, contextlib, os, resource, time
        from torch.utils.data import DataLoader

        def crash():
            # torch raises only if SIGCHLD comes before `join` has collected the worker. A child
            # that keeps the worker's pipe open for a moment decides that race.
            if not os.fork():
                time.sleep(1)
                os._exit(0)
            os.abort()

        def crash_at_exit(worker):
            atexit.register(crash)

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            loader = DataLoader(
                range(20), 10, num_workers=1, worker_init_fn=crash_at_exit,
                multiprocessing_context="spawn",
            )
            with contextlib.suppress({"" if script_fails else "RuntimeError"}):
                list(loader)
        """
    results = labkit.watch([sys.executable, write("job.py", script)])
    found = finding(results, "worker-killed")
    assert re.search("SIGABRT.*had finished its work", found.message)
    assert "one by one" not in found.fix
    assert results.summary["exit_code"][0] == script_fails
    assert ("worker-killed" in set(problems(results)["code"])) == script_fails


def test_under_torchrun_the_error_is_that_of_the_rank_that_died_first():
    script = """\
        import os, resource, time

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.environ["RANK"] == "1":
            os.abort()
        time.sleep(60)
        """
    (error,) = labkit.watch([*torchrun(), write("job.py", script)]).summary["error"]
    assert re.fullmatch(r"ChildFailedError: Signal 6 \(SIGABRT\) received by PID \d+", error)


def test_the_scripts_own_faulthandler_keeps_its_dump(capfd):
    results = labkit.watch(job("index == 25 and os.abort()", f"faulthandler.enable(); {LOADER}"))
    assert "Fatal Python error: Aborted" in capfd.readouterr().err
    assert "SIGABRT" in finding(results, "worker-killed").message


@pytest.mark.quick
def test_growth_has_its_rate_and_the_time_to_the_limit():
    results = labkit.load(saved_file("native_leak"))
    message = finding(results, "memory-grows").message
    leaked = 10 * 200_000 / 2**20
    assert float(re.search(r"([\d.]+) MiB a batch", message)[1]) == pytest.approx(leaked, rel=0.1)
    per_s, minutes = map(
        float, re.search(r"([\d.]+) MiB a second.*about (\d+) minutes", message).groups()
    )
    free = 1024 * results.runs[0].meta["machine"]["memory_gib"] - results.value("peak_mib")
    assert minutes == pytest.approx(free / per_s / 60, abs=1)


@pytest.mark.saved
def test_warm_up_is_no_growth():
    results = labkit.watch(job(f"index < 800 and {KEEP}"))
    assert max(results.memory["private_anon_mib"]) > 190
    assert "memory-grows" not in set(results.findings["code"])


@pytest.mark.saved
@pytest.mark.parametrize(
    ("start", "step", "words"),
    [
        ("ring = np.zeros((200, 2**18))", "ring[batch[0] // 10] = 1", "such as ring of 400 MiB"),
        ("ring = collections.deque(maxlen=200)", "ring.append(np.ones(2**17))", "It stops at 200"),
    ],
)
def test_a_buffer_that_is_still_filling_is_only_a_note(start, step, words):
    results = labkit.watch(job(start=f"{start}; {LOADER}", step=f"{step}; time.sleep(0.01)"))
    found = finding(results, "memory-grows")
    assert (found.severity, words in found.message, "would meet" in found.message) == (
        "note",
        True,
        False,
    )


@pytest.mark.saved
def test_a_heap_that_only_fragments_is_no_leak():
    start = "loader = DataLoader(own, 4, num_workers=1, multiprocessing_context='fork')"
    command = job("return torch.full((3, 512, 512), 1.0)", start, length=480)
    assert problems(labkit.watch(command)).query("code == 'memory-grows'").empty


@pytest.mark.saved
def test_a_cache_that_has_filled_with_the_whole_dataset_in_each_worker_is_named():
    start = (
        "own.cache = {}; loader = DataLoader(own, 10, True, num_workers=2, persistent_workers=True)"
    )
    item = "index in self.cache or self.cache.update({index: np.ones(2**16)})"
    results = labkit.watch(job(item, start, "time.sleep(0.005)", length=400, epochs=20))
    assert "each worker now holds the whole dataset" in finding(results, "memory-grows").message


@full
def test_looking_for_growth_copies_no_dataset_into_a_worker():
    start = f"own.records = [{{'n': str(n)}} for n in range(600_000)]; gc.freeze(); {LOADER}"
    measure = "index == 1499 and print(psutil.Process().memory_full_info().uss / 2**20)"
    command = job(f"{KEEP}; {measure}", start)
    alone, watched = call(command), call([*LABKIT, "watch", "--", *command])
    assert "PROBLEM memory-grows at dataset.kept" in watched.stderr
    assert float(watched.stdout) - float(alone.stdout) < 5  # The records take 170 MiB.


def test_looking_for_growth_keeps_none_of_the_scripts_variables_alive():
    start = f"big = torch.ones(1); gone = weakref.ref(big); history = []; {LOADER}"
    step = "history.append(torch.ones(2**18)); time.sleep(0.01)"
    results = labkit.watch(job(start=start, step=step, end="del big; assert gone() is None"))
    only(results)
    assert finding(results, "memory-grows").where == "history"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "path"),
    [("stale_epoch", "dataset.epoch"), ("stale_global", "SETTINGS['longest']")],
)
def test_only_what_workers_read_and_missed_is_stale(name, path):
    assert finding(labkit.load(saved_file(name)), "stale-workers").where == path


@pytest.mark.saved
def test_workers_that_start_one_after_another_are_said_to_and_the_fix_has_its_warning():
    found = finding(labkit.watch([sys.executable, CASES / "restart_cost.py"]), "slow-worker-start")
    assert "one after another" in found.message
    assert "never see a later change" in found.fix


@pytest.mark.saved
def test_ranks_without_workers_that_share_a_seed_get_a_note():
    source = """\
        import os, random, torch
        from torch.utils.data import DataLoader, DistributedSampler

        class Noisy(list):
            def __getitem__(self, index):
                return index + random.random()

        rank = int(os.fork() == 0)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/s", rank=rank, world_size=2)
        random.seed(0)
        data = Noisy(range(200))
        list(DataLoader(data, 10, sampler=DistributedSampler(data)))
        torch.distributed.barrier()
        rank or os.wait()
        """
    found = finding(labkit.watch([sys.executable, write("job.py", source)]), "repeated-randomness")
    assert (found.severity, found.where) == ("note", "the global generator of random")
