import itertools
import re
from pathlib import Path

import pytest
from helpers import FIXTURES, LABKIT, call, write
from matplotlib.figure import Figure

import labkit
from labkit import plot
from labkit.plot.embedding import block
from labkit.plot.style import METHODS
from labkit.views.labels import number

pytestmark = pytest.mark.quick
PICTURES = [getattr(plot, name) for name in plot.__all__ if name not in ("png", "tuning")]


def drawn(picture, results, **options):
    ax = Figure().add_subplot()
    assert picture(results, ax=ax, **options) is ax
    return ax


def texts(ax):
    return " ".join(" ".join(text.get_text() for text in ax.texts).split())


@pytest.mark.parametrize(
    ("picture", "column", "unit"),
    [
        (plot.memory_per_worker, "worker_uss_mib", "(MiB)"),
        (plot.startup_time, "first_batch_s", "(s)"),
    ],
)
def test_the_two_plots_show_the_medians_in_each_methods_colour(picture, column, unit):
    results = labkit.recorded("start-here", step="sweep")
    ax = drawn(picture, results)
    assert unit in ax.get_ylabel()
    assert [bars.get_label() for bars in ax.containers] == ["fork", "spawn"]
    for bars in ax.containers:
        line, method = bars.lines[0], bars.get_label()
        assert line.get_color() == METHODS[method][0]
        assert line.get_ydata()[-1] == results.where(start_method_used=method, num_workers=2).value(
            column
        )
    assert "Recorded: Linux" in texts(ax)


@pytest.mark.parametrize("picture", PICTURES, ids=lambda picture: picture.__name__)
def test_every_picture_says_why_it_is_empty_and_labels_the_stand_in(picture):
    assert "Nothing to show" in texts(drawn(picture, labkit.Results()))
    assert "Nothing to show" in texts(
        drawn(picture, labkit.recorded("one-copy").where(status="timeout"))
    ) or picture in (
        plot.job_memory,
        plot.memory_over_time,
        plot.stages,
        plot.timeline,
    )
    assert "Stand-in device" in texts(drawn(picture, labkit.recorded("workers-on-the-gpu")[0]))


@pytest.mark.parametrize("size", [(8, 4), (6.6, 4.4)])
@pytest.mark.parametrize("lesson", ["sharing-a-machine"])
@pytest.mark.parametrize("column", ["samples_per_s", "total_pss_mib", "step_s"])
def test_long_names_and_large_numbers_leave_the_bars_axis_readable(lesson, column, size):
    figure = Figure(figsize=size, layout="constrained")
    runs = labkit.recorded(lesson)
    named = sum((run for run in runs if run.summary["augment"].notna().all()), labkit.Results())
    ax = plot.compare(named, column, figure.add_subplot())
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) > 2
    assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))


def test_a_pictures_alt_text_has_its_figures():
    results = labkit.recorded("start-here", step="sweep")
    spawn = [results.where(start_method="spawn", num_workers=n) for n in (1, 2)]
    first, last = (number(run.value("worker_uss_mib")) for run in spawn)
    assert f"spawn, from {first} to {last}" in block(plot.memory_per_worker, results).html()
    bars = block(lambda runs, ax: plot.compare(runs, "worker_uss_mib", ax), results).html()
    assert f"num_workers=2, start_method=spawn: {last}" in bars


def test_lines_of_one_method_differ_and_any_number_can_be_the_x_axis():
    rows = "".join(f"r{n},ok,1,spawn,{n * 1000},{n}\n" for n in (1, 2, 4))
    head = "run_id,status,num_workers,start_method_used,samples,first_batch_s\n"
    results = labkit.load(write("summary.csv", head + rows))
    lines = [bars.lines[0] for bars in drawn(plot.startup_time, results).containers]
    assert (
        len({line.get_color() for line in lines}) == len({line.get_marker() for line in lines}) == 3
    )
    (bars,) = drawn(plot.startup_time, results, x="samples").containers
    assert bars.lines[0].get_xydata().tolist() == [[1000, 1], [2000, 2], [4000, 4]]


def test_the_samples_picture_counts_padding():
    ax = drawn(plot.samples, labkit.recorded("splitting-data").where(samples=41, ranks=3))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "read once: 40",
        "read more than once: 1",
        "never read: 0",
    ]


def test_the_room_has_a_row_per_learner():
    for name, seconds in (("a", 4.5), ("b", 9.25)):
        head = "run_id,status,num_workers,start_method_used,first_batch_s,machine\n"
        Path(f"{name}.csv").write_text(
            f'{head}{name},ok,4,spawn,{seconds},"macOS, arm64, 8 cores, 16 GiB, Python 3.12, torch 2.13"'
        )
    ax = drawn(plot.room, labkit.load("a.csv", "b.csv"))
    assert [label.get_text() for label in ax.get_yticklabels()] == [
        "a.csv (macOS, 8 cores)",
        "b.csv (macOS, 8 cores)",
    ]
    assert list(ax.lines[0].get_xdata()) == [4.5, 9.25]


def test_the_report_shows_before_and_after_in_one_file():
    before, after = labkit.load(FIXTURES.glob("three_faults/*.zip"))
    before.save("before")
    after.save("after")
    done = call([*LABKIT, "report", "before", "after"])
    assert "Fixed: duplicate-samples, repeated-randomness." in done.stdout
    assert "Now only a note: slow-worker-start." in done.stdout
    html = Path("after/report.html").read_text()
    assert html.count('src="data:image/png') == html.count("src=") > 4
    assert re.findall(r'href="(.*?)"', html) == ["#05_start_methods"]
    assert '<ul id="05_start_methods">' in html
    assert "Ranks from <code>mp.spawn</code> spawn their workers." in html
    assert min(map(len, re.findall(r'alt="(.*?)"', html))) > 50
    assert "Wait for the first batch (s)" in done.stdout
    assert "first_batch_s" not in done.stdout.partition("Fixed:")[0]
    assert "Next: make the first fix" in repr(before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--start-method", "spwan"], "Did you mean 'spawn'?"),
        (["sweep", "--workers", "0, x"], "num_workers='x' is not valid"),
        (["report", FIXTURES / "absent"], "does not exist"),
    ],
)
def test_the_command_line_gives_one_line_for_bad_input(arguments, message):
    done = call([*LABKIT, *arguments])
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


def test_an_axis_of_sizes_has_round_ticks():
    ax = drawn(
        plot.compare, labkit.recorded("start-methods", step="layouts"), column="pickle_bytes"
    )
    assert {"4 MiB", "8 MiB"} <= {label.get_text() for label in ax.get_xticklabels()}
