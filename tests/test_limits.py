import os
from pathlib import Path

import pytest
from helpers import LABKIT, call, dataset, full, isolated

import labkit
from labkit.errors import RunWarning
from labkit.measure.host import linux, machine

GIB = 2**30


@pytest.mark.quick
@pytest.mark.linux("it reads cgroups")
@pytest.mark.parametrize(
    ("version", "line", "files"),
    [
        (
            "v2",
            "0::/slurm/job",
            {
                "slurm/memory.max": GIB,
                "slurm/memory.current": GIB // 2,
                "slurm/job/memory.max": "max",
                "slurm/memory.stat": f"inactive_file {GIB // 4}",
            },
        ),
        (
            "v1",
            "4:memory:/docker/abc",
            {"memory/memory.limit_in_bytes": GIB, "memory/memory.usage_in_bytes": GIB // 4},
        ),
    ],
)
def test_what_cannot_fit_in_a_cgroup_is_refused(monkeypatch, tmp_path, version, line, files):
    for name, content in {**files, "self/cgroup": line}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(content))
    monkeypatch.setattr(linux, "PROC", tmp_path)
    monkeypatch.setattr(linux, "CGROUPS", tmp_path)
    assert machine.free_memory() == (768, f"the cgroup {version} limit of 1,024 MiB")
    with pytest.raises(
        ValueError, match=f"about [\\d,]+ MiB.*568 MiB.*cgroup {version}.*Lower num_workers"
    ):
        labkit.run(num_workers=8)


@pytest.mark.quick
def test_limits_are_stated_and_can_be_raised(monkeypatch):
    with pytest.raises(ValueError, match="limit of 64.*LABKIT_MAX_RANKS"):
        labkit.run(ranks=10_000)
    with pytest.raises(ValueError, match="LABKIT_MAX_SWEEP_RUNS"):
        labkit.sweep(samples=range(1, 1000), epochs=range(1, 1000))
    monkeypatch.setenv("LABKIT_MAX_RANKS", "20000")
    with pytest.raises(ValueError, match="MiB of memory"):
        labkit.run(ranks=10_000)


def test_a_run_that_grows_past_its_budget_is_stopped(small, monkeypatch):
    monkeypatch.setenv("LABKIT_MEMORY_MIB", "700")
    own = dataset(
        "self.kept.append(np.ones(2**18)); time.sleep(0.005); return 0", init="self.kept = []"
    )
    with pytest.warns(RunWarning, match="grew past its limit of 700 MiB"):
        results = labkit.run(small, dataset=own, ranks=1, num_workers=0, samples=1500)
    assert results.memory["uss_mib"].max() < 1500


RUN = [*LABKIT, "run", "--launcher", "python", "--start-method", "fork"]


@pytest.mark.parametrize(
    ("set_up", "options", "message"),
    [
        ("mount -t tmpfs -o size=1m none /dev/shm", ["--workers=8"], "/dev/shm has 1.0 MiB free"),
        ("mount -t tmpfs -o size=1m none disk", ["--out", "disk/runs"], "is full"),
        ("ulimit -n 36", [], "the limit is 36"),
    ],
)
def test_a_limit_that_is_too_low_is_named_before_the_run(set_up, options, message):
    os.mkdir("disk")
    done = call(isolated(set_up, [*RUN, *options]))
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    ), done.stderr


@full
def test_a_disk_that_fills_during_a_run_is_named():
    os.mkdir("disk")
    own = dataset(init="os.system('cat /dev/zero > disk/filler'); time.sleep(20)")
    done = call(
        isolated(
            "mount -t tmpfs -o size=4m none disk", [*RUN, "--dataset", own, "--out", "disk/runs"]
        )
    )
    assert (done.returncode, "is full. Free some space" in done.stdout) == (1, True), done.stderr


@full
def test_a_real_cgroup_refuses_one_run_and_stops_another_before_anything_is_killed(cgroup):
    inside = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs", *RUN]
    refused = call([*inside, "--dataset=dicts", "--samples=1000000"])
    assert "the cgroup v1 limit of 900 MiB" in refused.stderr
    own = dataset(
        "self.kept.append(np.ones(2**18)); time.sleep(0.005); return 0", init="self.kept = []"
    )
    stopped = call([*inside, "--dataset", own, "--workers=0"])
    assert "grew past" in stopped.stdout, stopped.stderr
    assert "oom_kill 0" in (cgroup / "memory.oom_control").read_text()
