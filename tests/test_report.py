"""The report: its first screen in each form, the answer while a job runs, and results for programs."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pyte
import pytest
from helpers import CASES, LABKIT, call, problems, wait_for, write
from known_cases import saved_file

import labkit
from labkit.diagnose import glance
from labkit.diagnose.diagnosis import CHECKS
from labkit.measure.tables.rows import Finding

LIBRARY = """
    import time, torch

    class Compose:
        def __init__(self, steps):
            self.steps = steps
        def __call__(self, sample):
            for step in self.steps:
                sample = step(sample)
            return sample

    class Blur(torch.nn.Module):
        def forward(self, sample):
            time.sleep(0.006)
            return sample

    class Crop:
        def __call__(self, sample):
            time.sleep(0.003)
            return sample

    class Folder(torch.utils.data.Dataset):
        def __init__(self, transform):
            self.transform = transform
        def __len__(self):
            return 400
        def __getitem__(self, index):
            return self.transform(torch.ones(4))
"""
TRAIN = """
    import argparse, sys, time, torch
    sys.path.append("site-packages")
    import pictures

    def make_data(train: bool):
        if not train:
            return pictures.Folder(pictures.Compose([pictures.Crop()]))
        steps = [
            pictures.Crop(),
            pictures.Blur(),
        ]
        return pictures.Folder(pictures.Compose(steps))

    parser = argparse.ArgumentParser()
    parser.add_argument("-j", "--workers", type=int, default=1)
    args = parser.parse_args()
    model = torch.nn.Linear(4, 1)
    for batch in torch.utils.data.DataLoader(make_data(True), 4, num_workers=args.workers):
        model(batch).sum().backward()
        time.sleep(0.005)
"""


def test_a_librarys_stages_are_timed_and_lead_to_the_users_lines_and_option():
    Path("site-packages").mkdir()
    write("site-packages/pictures.py", LIBRARY)
    results = labkit.watch([sys.executable, write("train.py", TRAIN)])
    stages = results.reading.set_index("stage")
    assert stages.loc["Blur", "share"] == pytest.approx(2 / 3, abs=0.15)
    assert list(stages.loc[["Blur", "Crop"], "where"]) == ["train.py:11", "train.py:10"]
    (found,) = problems(results).itertuples()
    assert "in Blur, chosen at train.py:11 (pictures.py:" in found.message
    assert "Raise --workers (num_workers) to" in found.fix
    assert results.lines["function"][0] == "Blur.forward"


def test_a_library_that_the_dataset_calls_itself_is_placed_at_that_line():
    source = """
        import time, pandas, torch

        class Visits(torch.utils.data.Dataset):
            table = pandas.Series(range(2_000_000))
            def __len__(self):
                return 100_000
            def __getitem__(self, index):
                return int(self.table.isin([index]).sum())

        began = time.time()
        for batch in torch.utils.data.DataLoader(Visits(), 8):
            time.sleep(0.002)
            if time.time() > began + 4:
                break
        """
    file = write("train.py", source)
    line = (
        Path(file)
        .read_text()
        .splitlines()
        .index(8 * " " + "return int(self.table.isin([index]).sum())")
    )
    results = labkit.watch([sys.executable, file])
    slowest = results.reading.iloc[0]
    assert (slowest["stage"], slowest["where"]) == ("Series.isin", f"train.py:{line + 1}")
    assert slowest["library_line"].startswith("pandas/")


def test_each_generator_of_a_chain_and_collating_and_pinning_are_stages():
    source = """
        import time, torch

        def decode(samples):
            for sample in samples:
                time.sleep(0.006)
                yield sample

        def crop(samples):
            for sample in samples:
                time.sleep(0.003)
                yield sample

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return crop(decode(range(280)))

        class Batch:
            def __init__(self, samples):
                time.sleep(0.012)
            def pin_memory(self):
                time.sleep(0.012)
                return self

        torch.accelerator.is_available = torch.cuda.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
        list(torch.utils.data.DataLoader(Stream(), 4, collate_fn=Batch, pin_memory=True))
        """
    reading = labkit.watch([sys.executable, write("train.py", source)]).reading
    shares = dict(zip(reading["stage"], reading["share"], strict=True))
    expected = {"decode": 0.4, "crop": 0.2, "collate": 0.2, "pin": 0.2}
    assert {name: shares[name] for name in expected} == pytest.approx(expected, abs=0.15)


def in_a_terminal(command, rows=60):
    """The lines that a terminal of 80 columns shows after a command, with those that have scrolled away."""
    import termios  # Windows has none.

    master, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (rows, 80))
    screen = pyte.HistoryScreen(80, rows, history=500)
    stream = pyte.ByteStream(screen)
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"}
    with (
        subprocess.Popen(list(map(str, command)), env=variables, **streams),
        open(master, "rb", 0) as output,
    ):
        os.close(terminal)
        try:
            while chunk := output.read(4096):
                stream.feed(chunk)
        except OSError:  # The last writer has gone.
            pass
    gone = ["".join(row[column].data for column in range(80)) for row in screen.history.top]
    return [line.rstrip() for line in [*gone, *screen.display] if line.strip()]


def test_the_first_screen_fits_a_terminal_and_the_rest_is_folded():
    command = [*LABKIT, "report", saved_file("slow_rank"), "--html", "report.html"]
    lines = in_a_terminal(command)
    assert len(lines) <= 24
    text = "\n".join(lines)
    order = [
        "1 problem",
        "waiting for other ranks █",
        "The job takes",
        "PROBLEM slow-rank",
        "Gain:",
        "Fix:",
    ]
    assert sorted(order, key=text.index) == order
    assert "Not checked" not in text
    assert "Not checked" in "\n".join(in_a_terminal([*command, "--all"]))
    piped = call(command).stdout
    assert "Not checked" in piped
    assert "\x1b" not in piped


SAME_ORDER = """
    import os, sys, time, torch

    model = torch.nn.Linear(1, 1)
    print("\\n" * 9 + "before", file=sys.stderr)
    print("bar: ", end="", file=sys.stderr, flush=True)
    loader = torch.utils.data.DataLoader(torch.rand(20, 1), shuffle=True)
    for epoch in range(2):
        torch.manual_seed(0)
        for batch in loader:
            model(batch).sum().backward()
    for step, batch in enumerate(torch.utils.data.DataLoader(range(int(sys.argv[1])))):
        time.sleep(0.05)
        if os.path.exists("stop"):
            break
        if step % 100 == 0:
            print("#", end="", file=sys.stderr, flush=True)
    print(" done", file=sys.stderr)
"""


def test_a_certain_problem_is_said_once_above_the_progress_bar_which_stays_whole():
    lines = in_a_terminal(
        [*LABKIT, "watch", "--", sys.executable, write("train.py", SAME_ORDER), 300], rows=8
    )
    said = [
        n for n, line in enumerate(lines) if line.startswith("labkit: same-order-every-epoch at")
    ]
    assert said == [lines.index("before") + 1]
    assert lines[said[0] + 2] == "bar: ### done"


def test_a_run_that_is_still_going_is_reported_and_does_not_pass():
    command = [
        *LABKIT,
        "watch",
        "--out",
        "run",
        "--",
        sys.executable,
        write("train.py", SAME_ORDER),
        "9000",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        try:
            wait_for(
                lambda: any('"so_far"' in f.read_text() for f in Path().glob("run/*/run.json"))
            )
            wait_for(lambda: len(problems(labkit.load("run"))))
            done = call([*LABKIT, "report", "run", "--json", "result.json", "--fail-on", "problem"])
        finally:
            Path("stop").touch()
    assert "still running after" in done.stdout.splitlines()[0]
    assert (done.returncode, job.returncode) == (3, 0)
    assert json.loads(Path("result.json").read_text())["runs"][0]["status"] == "running"
    assert "It ran to its end" in repr(labkit.load("run"))


@pytest.mark.parametrize(
    ("script", "code", "outcome"),
    [
        ([CASES / "new_iterators.py", "--fixed"], 0, "passed"),
        ([CASES / "repeated_stream.py"], 3, "problem"),
        (["-c", "print('no loader')"], 4, "unchecked"),
        (["-c", "raise SystemExit(7)"], 7, "failed"),
    ],
)
def test_programs_get_a_result_and_a_distinct_exit_code(script, code, outcome):
    options = ["--json", "result.json", "--fail-on", "problem"]
    assert (
        call([*LABKIT, "watch", "--out", "run", *options, "--", sys.executable, *script]).returncode
        == code
    )
    result = json.loads(Path("result.json").read_text(), parse_constant=pytest.fail)
    assert (result["format"], result["kind"], result["outcome"]) == (1, "report", outcome)
    (run,) = result["runs"]
    assert {
        *run["passed"],
        *run["unchecked"],
        *(f["code"] for f in run["findings"]),
    } == CHECKS.keys()
    documented = (CASES.parents[1] / "docs/automation.md").read_text()
    assert [key for key in [*result, *run] if f"`{key}`" not in documented] == []
    assert call([*LABKIT, "report", "run", *options]).returncode == code
    assert json.loads(Path("result.json").read_text()) == result


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--json", "train.py"], "not a labkit result"),
        (["--fail-on", "problems"], "Did you mean 'problem'"),
    ],
)
def test_a_bad_option_is_refused_before_the_script_runs(options, words):
    source = "open('ran', 'w')"
    done = call([*LABKIT, "watch", *options, "--", sys.executable, write("train.py", source)])
    assert (done.returncode, words in done.stderr) == (2, True)
    assert (Path("ran").exists(), Path("train.py").read_text()) == (False, source)


@pytest.mark.quick
def test_problems_come_in_order_of_cost_and_each_has_a_gain():
    found = labkit.load(saved_file("many_in_one_process")).rows(Finding)
    assert glance.by_cost(found, "problem")[-1].code == "dataset-copied-per-worker"
    everything = problems(labkit.load(saved_file("slow_rank").parent.glob("*.zip")))
    assert set(everything.loc[everything["gain"].isna(), "code"]) == set()


@pytest.mark.quick
def test_a_users_text_stays_text_in_a_terminal_a_pipe_and_a_page():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    name = "[blink]<img src=x>\x1b[2J:smile:"
    run = labkit.load(saved_file("slow_transform")).runs[0]
    run.meta["command"] = name
    for event in run.events:
        if event["event"] == "loader":
            event["lines"] = [f"{name}.py:1"]
        if event["event"] == "fetches":
            event["stages"] = [[f"{name}.py:2", name, "", 1.0]]
    report = labkit.report(labkit.Results([run]))
    for stream in (Terminal(), io.StringIO()):
        report.show(stream)
        assert "[blink]<img src=x>" in stream.getvalue()
        assert ":smile:" in stream.getvalue()
        assert "\x1b[2J" not in stream.getvalue()
    assert "<img src=x>" not in report._repr_html_()
