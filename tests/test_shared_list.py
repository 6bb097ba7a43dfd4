import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import sqlite3
import stat
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import FIXTURES, call, isolated, python, wait_for, write
from hypothesis import given
from hypothesis import strategies as st

from labkit.shared_list import SharedList, SharedListError

pytestmark = pytest.mark.quick
PRIVATE = 0o666 if os.name == "nt" else 0o600  # On Windows, the mode says only "writable".
RECORDS = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.lists(RECORDS), st.slices(10), st.integers(-12, 12))
def test_it_reads_like_the_list_it_was_built_from(records, part, index):
    shared = SharedList(iter(records))
    assert list(shared) == list(pickle.loads(pickle.dumps(shared))) == records
    assert shared[part] == records[part]
    if -len(records) <= index < len(records):
        assert shared[np.int64(index)] == records[index]
    else:
        with pytest.raises(IndexError):
            shared[index]


def test_it_builds_without_holding_the_records_and_pickles_small():
    tracemalloc.start()
    shared = SharedList(bytes(10_000) for _ in range(2000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert len(pickle.dumps(shared)) < 400


def test_it_imports_nothing_else():
    loaded = python(
        """
        import sys
        from labkit import SharedList
        SharedList.cached("list", lambda: [1])
        print(sorted(m for m in sys.modules if m.startswith(("labkit", "torch", "numpy"))))
        """
    )
    assert loaded == "['labkit', 'labkit.cache_inputs', 'labkit.errors', 'labkit.shared_list']"


@pytest.mark.parametrize(
    "method", [pytest.param("fork", marks=pytest.mark.linux("it forks")), "spawn"]
)
def test_only_its_owner_removes_a_temporary_list(method):
    shared = SharedList("abc")
    path = Path(shared.path)
    child = multiprocessing.get_context(method).Process(target=list, args=(shared,))
    child.start()
    child.join()
    pickled = pickle.dumps(copy.deepcopy(shared))
    assert (child.exitcode, pickle.loads(pickled)[2]) == (0, "c")
    assert stat.S_IMODE(path.stat().st_mode) == PRIVATE
    del shared
    gc.collect()
    assert not path.exists()
    with pytest.raises(SharedListError, match="keep that object"):
        pickle.loads(pickled)


def test_a_temporary_list_goes_at_exit_and_after_a_bad_record(tmp_path):
    source = """
        import labkit
        kept = labkit.SharedList([1])
        try:
            labkit.SharedList([1, lambda: 2])
        except TypeError as error:
            print(error)
        """
    assert "Record 1 cannot be pickled" in python(
        source, env={**os.environ, "TMPDIR": str(tmp_path)}
    )
    assert not list(tmp_path.iterdir())


def test_a_saved_list_opens_and_any_damage_is_named():
    SharedList(["één", 2, None]).save("saved")
    assert list(SharedList.open("saved")) == ["één", 2, None]
    assert stat.S_IMODE(os.stat("saved").st_mode) == PRIVATE
    whole = Path("saved").read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*(whole[:size] for size in range(len(whole))), *flipped]:
        Path("bad").write_bytes(damaged)
        with pytest.raises(SharedListError, match="bad"):
            SharedList.open("bad")
    Path("newer").write_bytes(whole[:8] + b"\2" + whole[9:])
    with pytest.raises(SharedListError, match="format version 2"):
        SharedList.open("newer")


@pytest.mark.skipif(os.name == "nt", reason="Windows cuts no file that is mapped")
def test_a_file_cut_before_a_worker_maps_it_gives_an_error():
    shared = SharedList(range(10_000))
    os.truncate(shared.path, 100)
    with pytest.raises(SharedListError, match="is cut"):
        pickle.loads(pickle.dumps(shared))


def test_saving_never_overwrites_another_file_and_a_replaced_list_is_noticed():
    Path("notes").write_text("mine")
    with pytest.raises(FileExistsError):
        SharedList([1]).save("notes")
    assert Path("notes").read_text() == "mine"
    pickled = pickle.dumps(SharedList.cached("list", lambda: [1]))
    SharedList([2]).save("list")
    with pytest.raises(SharedListError, match="other records"):
        pickle.loads(pickled)


def test_the_version_1_file_opens():
    assert list(SharedList.open(FIXTURES / "v1.sharedlist")) == [
        {"id": 0, "text": "één"},
        (1.5, None),
        b"",
    ]


@pytest.mark.linux("elsewhere the next list removes it")
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_a_builder_that_is_killed_leaves_nothing(ending, tmp_path):
    source = f"""if True:
        import os, signal, labkit
        def records():
            yield 1
            os.kill(os.getpid(), signal.{ending})
        whole, half = labkit.SharedList([1]), labkit.SharedList(records())"""
    done = call([sys.executable, "-c", source], env={**os.environ, "TMPDIR": str(tmp_path)})
    assert done.returncode < 0
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name == "nt", reason="it imitates macOS")
def test_without_proc_the_next_list_removes_what_a_killed_builder_left(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    in_use, abandoned = SharedList([1]), Path(write("labkit-old.templist", ""))
    for file in (in_use.path, abandoned):
        os.utime(file, (0, time.time() - 100))
    SharedList([2])
    assert [str(file) for file in tmp_path.iterdir()] == [in_use.path]


def test_a_view_of_a_tensor_stores_only_its_own_numbers():
    table = torch.arange(100 * 1000.0).view(100, 1000)
    shared = SharedList({"row": row, "column": table[:, n]} for n, row in enumerate(table))
    assert os.path.getsize(shared.path) < 1.5 * table.nbytes
    assert torch.equal(shared[7]["row"], table[7])
    assert torch.equal(shared[7]["column"], table[:, 7])


BUILDER = """
    import argparse, functools, glob, json, sys
    from pathlib import Path
    from labkit import SharedList

    SCALE = 1
    args = argparse.Namespace(split="train", local_rank=int(sys.argv[1]))

    @functools.cache
    def parse(line: str) -> int:
        return SCALE * int(line)

    class Reader:
        def __init__(self, folder: Path) -> None:
            self.folder = folder

        def records(self, offset: int):
            import helper
            print("built", end=" ")
            with open("log.txt", "a") as log:
                log.write("building")
            for name in sorted(glob.glob(f"{self.folder}/*.{args.split}")):
                yield parse(Path(name).read_text()) + offset + helper.EXTRA

    build = functools.partial(Reader(Path("data")).records, offset=0)
    print(list(SharedList.cached("data/cache", build)))
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "printed"),
    [
        ("data/a.train", "1", "2", "built [2]"),
        ("data/b.train", "", "5", "built [1, 5]"),
        ("helper.py", "0", "20", "built [21]"),
        ("job.py", "SCALE = 1", "SCALE = 3", "built [3]"),
        ("job.py", "* int(line)", "- int(line)", "built [0]"),
        ("job.py", "offset=0", "offset=4", "built [5]"),
        ("job.py", 'split="train"', 'split="test"', "built [9]"),
        ("job.py", "SCALE = 1", "# A comment.\nunused = 7\nSCALE = 1", "[1]"),
        ("data/a.test", "9", "8", "[1]"),
        ("log.txt", "building", "", "[1]"),
    ],
)
def test_a_cache_is_built_again_exactly_when_its_code_or_data_has_changed(file, old, new, printed):
    def run(rank):
        done = call([sys.executable, "job.py", rank])
        return done.stdout.strip() or done.stderr

    os.mkdir("data")
    write("data/a.train", "1"), write("data/a.test", "9")
    write("helper.py", "EXTRA = 0"), write("job.py", BUILDER)
    assert run(0) == "built [1]"
    write(file, Path(file).read_text().replace(old, new) if old else new)
    assert run(1) == printed
    assert run(2) == printed.removeprefix("built ")


def test_a_cache_notices_a_database_and_what_is_declared():
    builds = []

    def build():
        builds.append(1)
        with contextlib.closing(sqlite3.connect(os.environ["DATABASE"])) as database:
            return database.execute("pragma user_version").fetchone()

    def read(version=1):
        return list(SharedList.cached("list", build, depends_on=["unseen", {"v": version}]))

    def set_version(number):
        with contextlib.closing(sqlite3.connect("rows.db")) as database:
            database.execute(f"pragma user_version = {number}")

    os.makedirs("unseen/deep")
    with mock.patch.dict(os.environ, DATABASE="rows.db"):
        set_version(1)
        assert (read(), read(), len(builds)) == ([1], [1], 1)
        set_version(2)
        assert (read(), len(builds)) == ([2], 2)
        write("unseen/deep/file", "new")
        assert (read(), read(), len(builds)) == ([2], [2], 3)
        assert (read(version=2), len(builds)) == ([2], 4)


def test_a_cache_of_unknown_origin_is_built_again_and_a_failed_build_loses_nothing():
    SharedList([1]).save("list")
    with pytest.raises(ZeroDivisionError):
        SharedList.cached("list", lambda: [1 / 0])
    assert list(SharedList.open("list")) == [1]
    assert list(SharedList.cached("list", lambda: [2])) == [2]
    with pytest.raises(SharedListError, match="not a SharedList"):
        SharedList.cached(write("notes", "mine"), list)
    assert Path("notes").read_text() == "mine"


ASK = """
import os, time, labkit
def build():
    open(f"built-by-{os.getpid()}", "w").close()
    yield 1
    while not os.path.exists("go"):
        time.sleep(0.01)
    yield 2
open(f"asking-{os.getpid()}", "w").close()
print(list(labkit.SharedList.cached("list", build)))
"""


def ask(count):
    askers = [
        subprocess.Popen([sys.executable, "-c", ASK], stdout=-1, stderr=-1, text=True)
        for _ in range(count)
    ]
    builder = int(wait_for(lambda: list(Path().glob("built-by-*")))[0].name.rpartition("-")[2])
    wait_for(lambda: len(list(Path().glob("asking-*"))) == count)
    return sorted(askers, key=lambda asker: asker.pid != builder)


def test_one_process_builds_and_the_others_wait():
    askers = ask(4)
    with pytest.raises(SharedListError, match="raise timeout_s"):
        SharedList.cached("list", list, timeout_s=0.2)
    Path("go").touch()
    assert [asker.communicate(timeout=60)[0] for asker in askers] == ["[1, 2]\n"] * 4
    assert len(list(Path().glob("built-by-*"))) == 1


def test_a_builder_that_dies_gives_those_who_wait_an_error_and_the_next_try_works():
    (builder,) = ask(1)
    threading.Timer(0.5, builder.kill).start()
    with pytest.raises(SharedListError, match="failed or was killed"):
        SharedList.cached("list", list)
    builder.communicate()
    assert list(SharedList.cached("list", lambda: [3])) == [3]


def test_a_full_disk_is_named_and_nothing_is_left():
    os.mkdir("tiny")
    source = (
        "import os, labkit\n"
        "try: labkit.SharedList.cached('tiny/list', lambda: [bytes(2**20)] * 3)\n"
        "finally: print(os.listdir('tiny'))"
    )
    done = call(isolated("mount -t tmpfs -o size=1m none tiny", [sys.executable, "-c", source]))
    assert "SharedListError" in done.stderr
    assert "The disk of tiny is full" in done.stderr
    assert done.stdout.strip() in ("[]", "['list.lock']")
