import csv
import io
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import FIXTURES
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit.measure.tables.columns import COLUMNS

pytestmark = pytest.mark.quick


@pytest.fixture
def folder():
    return Path(shutil.copytree(FIXTURES / "v1", "één map"))


def test_the_version_1_folder_opens_whole():
    results = labkit.load(FIXTURES / "v1")
    expected = json.loads((FIXTURES / "v1-tables.json").read_text())
    for name, table in expected.items():
        assert len(results.table(name)) == table["rows"]
        assert set(table["columns"]) <= set(COLUMNS[name])
    saved = labkit.load(FIXTURES / "v1/summary.csv").summary
    figures = [
        "run_id",
        "ranks",
        "first_batch_s",
        "worker_uss_mib",
        "total_pss_mib",
        "cuda_processes",
    ]
    pd.testing.assert_frame_equal(results.summary[figures], saved[figures], atol=1e-5)


def test_a_cut_last_line_loses_that_line_alone(folder):
    before = labkit.load(folder).runs[0]
    for name in ("memory.jsonl", "events.jsonl"):
        file = folder / before.meta["run_id"] / name
        file.write_bytes(file.read_bytes()[:-9])
    after = labkit.load(folder).runs[0]
    assert (after.memory, len(after.events)) == (before.memory[:-1], len(before.events) - 1)


@pytest.mark.parametrize(
    ("pattern", "text", "message"),
    [
        ("labkit.json", '{"format": 2}', "labkit.json has format version 2"),
        ("*/run.json", '{"format": 2}', "run.json has format version 2"),
        ("*/run.json", '{"format": 1}', "run.json is damaged"),
        ("*/run.json", "", "run.json is damaged"),
        ("*/events.jsonl", "oops\n{}\n", "events.jsonl is damaged: line 1"),
    ],
)
def test_a_newer_or_damaged_file_is_named(folder, pattern, text, message):
    next(folder.glob(pattern)).write_text(text)
    with pytest.raises(ValueError, match=message):
        labkit.load(folder)


def test_a_folder_with_something_else_is_never_written_to():
    Path("thesis").mkdir()
    Path("thesis/summary.csv").write_text("mine")
    for attempt in (labkit.run, labkit.sweep, lambda out: labkit.watch([sys.executable], out=out)):
        with pytest.raises(FileExistsError, match="other files"):
            attempt(out="thesis")
    with pytest.raises(FileExistsError):
        labkit.report(FIXTURES / "v1").save("thesis/summary.csv")
    assert [file.read_text() for file in Path("thesis").iterdir()] == ["mine"]


def test_a_room_loads_from_folders_zips_and_csv_files_with_the_learners_kept_apart():
    first, second, third = list(labkit.recorded("start-here"))[-3:]
    first.save("room/Zoë")
    second.save("packed")
    shutil.make_archive("room/b", "zip", "packed")
    third.to_csv("room/c.csv")
    room = labkit.load(Path("room").iterdir())
    assert sorted(room.summary["source"]) == ["Zoë", "b.zip", "c.csv"]
    assert sorted(room.medians().reset_index()["source"]) == ["Zoë", "b.zip", "c.csv"]


def labelled(label):
    run = labkit.load(FIXTURES / "v1").runs[0]
    run.meta["settings"]["label"] = label
    return labkit.Results([run])


@given(st.text("=+-@'\"\t\n ,;é1.<>$truex", min_size=1).filter(lambda text: text == text.rstrip()))
def test_a_label_stays_text_in_csv(label):
    labelled(label).to_csv("summary.csv")
    with open("summary.csv", encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file))["label"][0] not in "=+-@\t1"
    assert labkit.load("summary.csv").summary["label"][0] == label


def test_a_label_stays_text_in_html_and_in_pictures():
    results = labelled(r"<script>x</script> $\broken{$") + labkit.recorded("start-here")
    labkit.report(results).save("report.html")
    for html in (results._repr_html_(), Path("report.html").read_text()):
        assert "&lt;script&gt;" in html
        assert "<script" not in html


@pytest.mark.parametrize(
    ("delimiter", "decimal", "encoding", "title"),
    [
        (";", ",", "cp1252", ""),
        ("\t", ".", "utf-16", ""),
        (",", ",", "utf-8", "Our room\n\n"),
        (";", ".", "utf-8-sig", "sep=;\n"),
    ],
)
def test_a_csv_that_went_through_a_spreadsheet_loads_the_same(delimiter, decimal, encoding, title):
    labelled("Zoë").to_csv("plain.csv")
    table = pd.read_csv("plain.csv").rename(columns=str.upper)
    text = table.to_csv(sep=delimiter, decimal=decimal, index=False).replace("False", "FALSE")
    Path("saved.csv").write_text(title + text + delimiter * 5, encoding=encoding)
    pd.testing.assert_frame_equal(
        labkit.load("saved.csv").summary, labkit.load("plain.csv").summary
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["run-1", "ok", "2", "12-Mar"]], "line 2: iter_s is '12-Mar'"),
        ([["run-1", "ok", "2", "1,234"]], "decimal mark or a thousands separator"),
        ([["run-1", "ok"]], "line 2 has 2 cells"),
        ([["Total", "", "", "3.5"]], "line 2 is not a run"),
    ],
)
def test_a_csv_that_cannot_be_read_safely_names_the_cause(rows, message):
    text = io.StringIO()
    csv.writer(text).writerows([["run_id", "status", "num_workers", "iter_s"], *rows])
    Path("summary.csv").write_text(text.getvalue(), newline="")
    with pytest.raises(ValueError, match=message):
        labkit.load("summary.csv")


def test_repeats_that_disagree_get_a_warning():
    Path("summary.csv").write_text(
        "run_id,status,num_workers,first_batch_s\na,ok,2,1.0\nb,ok,2,2.5\nc,ok,4,1.0\nd,ok,4,1.1\n"
    )
    (warning,) = labkit.load("summary.csv").notes
    assert "from 1 to 2.5 over 2 repeats of num_workers=2" in warning
