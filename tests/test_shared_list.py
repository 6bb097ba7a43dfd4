import copy
import gc
import multiprocessing
import os
import pickle
import stat
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, call, isolated, python, wait_for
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
    assert loaded == "['labkit', 'labkit.errors', 'labkit.shared_list']"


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
