import os
import re
import sys
import zipfile
from pathlib import Path

import draw
import nbformat
import pytest
import schedule
from helpers import LABKIT, busy_machine, call, full
from lesson_source import NOTEBOOKS, STEMS, make, terms
from nbclient import NotebookClient

import labkit
from labkit.course import magic, questions, recordings, workspace
from labkit.course.checks.exercises import EXERCISES, OF_A_MYSTERY
from labkit.measure import host


def execute(notebook, **variables):
    NotebookClient(notebook, timeout=900).execute(env={**os.environ, **variables})
    return notebook


def shown(cell):
    return "".join(
        output.get("data", {}).get("text/plain", "") + output.get("text", "")
        for output in cell.outputs
    )


def verdict(cell):
    """A check of a script comes after what that script prints."""
    (result,) = (output for output in cell.outputs if output.output_type == "execute_result")
    return result.data["text/plain"]


def section(stem, title):
    (cell,) = (c for c in make(stem, "learner").cells if c.source.startswith(f"## {title}\n"))
    return cell.source


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


@full
@pytest.mark.parametrize("stem", STEMS)
def test_a_learners_notebook_runs_unsolved_on_real_experiments(stem):
    notebook = execute(nbformat.read(NOTEBOOKS / f"{stem}.ipynb", 4))
    assert all(verdict(cell).startswith("Not yet.") for cell in tagged(notebook, "check-exercise"))
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        assert ("Recorded, not measured" in shown(cell)) == ("from_gpu_machine(" in cell.source)


@full
@pytest.mark.parametrize("stem", STEMS)
def test_only_the_solution_passes_its_check(stem):
    notebook = execute(make(stem, "trial"), LABKIT_RECORDED="1")
    solved = [verdict(cell) for cell in tagged(notebook, "check-solution")]
    assert len(solved) >= (1 if stem < "01" else 2)
    assert all(text.startswith("Passed.") for text in solved), solved
    for cell in tagged(notebook, "check-exercise") + tagged(notebook, "check-wrong"):
        assert re.match(r"Not yet\. \S.{8,}", verdict(cell)), shown(cell)
        assert "The run failed" not in shown(cell)


@full
@pytest.mark.parametrize("stem", STEMS)
def test_every_solution_passes_on_a_busy_machine(stem):
    notebook = make(stem, "trial")
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    files = [cell for cell in notebook.cells if cell.source.startswith("%%writefile")]
    needed = [first, *files, *tagged(notebook, "solution"), *tagged(notebook, "check-solution")]
    notebook.cells = [cell for cell in notebook.cells if cell in needed]
    with busy_machine():
        verdicts = [verdict(cell) for cell in tagged(execute(notebook), "check-solution")]
    assert verdicts
    assert all(text.startswith("Passed.") for text in verdicts), verdicts


SLOW = ("02", "03", "04", "12", "13")  # These run scripts or a tuning, even on their recordings.


@pytest.mark.parametrize(
    "stem", [pytest.param(stem, marks=full if stem.startswith(SLOW) else ()) for stem in STEMS]
)
def test_a_lesson_runs_on_its_recordings(stem):
    notebook = make(stem, "solution")
    checks = tagged(notebook, "check-solution")[stem < "01" :]  # They run real experiments.
    notebook.cells = [cell for cell in notebook.cells if cell not in checks]
    execute(notebook, LABKIT_RECORDED="1")
    assert all(verdict(cell).startswith("Passed.") for cell in tagged(notebook, "check-solution"))
    for cell in notebook.cells:
        calls = re.findall(r"lab\.(?:run|sweep|watch|forecast|from_gpu_machine)", cell.source)
        if cell.cell_type == "code" and calls:
            assert shown(cell).count("Recorded, not measured now") >= len(calls), cell.source
            assert cell.source.count("step=") == len(calls), cell.source


@pytest.mark.first_case_only
@pytest.mark.parametrize("stem", STEMS)
def test_the_first_cell_is_all_that_the_exercises_and_the_explorer_need(stem):
    notebook = make(stem, "learner")
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source += "\nlab.check = lambda name, answer: name"
    notebook.cells = [first, *(cell for cell in notebook.cells if cell.metadata.get("tags"))]
    assert "The labkit explorer" in shown(tagged(execute(notebook), "explorer")[0])


@pytest.mark.quick
@pytest.mark.parametrize("stem", STEMS)
def test_without_labkit_the_first_cell_says_how_to_install_it(stem):
    first = next(cell for cell in make(stem, "learner").cells if cell.cell_type == "code")
    without = "import sys; sys.modules['labkit'] = None\n"
    source = without + first.source[first.source.index("try:") :]
    assert "First run `%pip install git+URL`" in call([sys.executable, "-S", "-c", source]).stderr


@pytest.mark.quick
@pytest.mark.parametrize("stem", STEMS)
def test_generated_notebooks_match_their_source(stem):
    advice = "Run tools/build_course.py."
    assert nbformat.read(NOTEBOOKS / f"{stem}.ipynb", 4).cells == make(stem, "learner").cells, (
        advice
    )
    solution = nbformat.read(NOTEBOOKS / "solutions" / f"{stem}.ipynb", 4)
    assert [c.source for c in solution.cells[1:]] == [
        c.source for c in make(stem, "solution").cells
    ], advice
    assert all(verdict(cell).startswith("Passed.") for cell in tagged(solution, "check-solution"))
    assert "image/png" in tagged(solution, "explorer")[0].outputs[0].data
    assert any("so the answer is" in shown(c) for c in solution.cells if c.cell_type == "code")


@pytest.mark.quick
def test_every_check_is_used_and_nothing_shipped_holds_a_local_path():
    sources = "".join(file.read_text("utf-8") for file in (NOTEBOOKS / "source").glob("*.py"))
    assert set(re.findall(r'lab\.check\("([\w-]+)"', sources)) == {*EXERCISES, *OF_A_MYSTERY}
    shipped = [file.read_text("utf-8") for file in NOTEBOOKS.glob("solutions/*.ipynb")]
    for file in recordings.FOLDER.rglob("*.zip"):
        with zipfile.ZipFile(file) as archive:
            shipped += [archive.read(name).decode() for name in archive.namelist()]
    assert not [
        found
        for text in shipped
        for found in re.findall(r"[\s\"'](/(?:home|root|tmp|work|Users)/\w[\w./-]*)", text)
    ]


@pytest.mark.quick
def test_the_dataset_magic_keeps_other_files_and_line_numbers():
    assert magic.write("", "class Mine:\n    pass\n") == {"Mine": "dataset_mine.py:Mine"}
    assert Path("dataset_mine.py").read_text().splitlines()[1] == "class Mine:"
    Path("train.py").write_text("mine")
    with pytest.raises(FileExistsError):
        magic.write("train", "class Mine: pass")
    with pytest.raises(ValueError, match="no class"):
        magic.write("other", "x = 1")


@full
def test_the_scale_setting_changes_large_experiments_only(monkeypatch, small):
    monkeypatch.setenv("LABKIT_SCALE", "2")
    lab = labkit.lesson("00_start_here")
    assert [lab.run(small, samples=n, batch_size=1000).value("samples") for n in (40, 10_000)] == [
        40,
        20_000,
    ]


@pytest.mark.quick
def test_a_lesson_counts_the_cores_of_the_machine_whose_results_it_shows(monkeypatch):
    lab = labkit.lesson("sharing-a-machine")
    monkeypatch.setattr(host.system, "cores", lambda: 96)
    assert lab.cores == 96
    monkeypatch.setenv("LABKIT_RECORDED", "1")
    assert f", {lab.cores} cores," in labkit.recorded(lab.name).summary["machine"][0]


@pytest.mark.quick
def test_copying_the_lessons_keeps_a_learners_work(tmp_path):
    workspace.copy_lessons(tmp_path)
    Path("05_start_methods.ipynb").write_text("mine")
    Path("06_reading_memory.ipynb").unlink()
    workspace.copy_lessons(tmp_path)
    assert Path("05_start_methods.ipynb").read_text() == "mine"
    assert (
        len(list(tmp_path.glob("*.ipynb"))) == len(list(tmp_path.glob("solutions/*.ipynb"))) == 14
    )


def test_the_handout_is_one_file_that_needs_no_network():
    assert call([*LABKIT, "handout"]).returncode == 0
    html = Path("handout.html").read_text()
    assert html.count("<section") == len(STEMS) + 2
    assert html.count('src="data:image/') == html.count('src="') > 30
    assert html.count('src="data:image/svg+xml;base64') == len(list(NOTEBOOKS.glob("drawings/*")))
    assert html.count('class="labkit-player') == 3
    assert min(map(len, re.findall(r'<img[^>]* alt="(.*?)"', html))) > 50
    assert html.count(" alt=") == html.count('src="')
    assert (
        html.count("The starting code")
        == html.count("What the solution changes")
        == len(EXERCISES) + len(OF_A_MYSTERY)
    )
    assert '<span class="gi">+mine = experiment.replace(ranks=3, num_workers=2)' in html
    assert not re.search(r"<(script[^>]* src|link)|@import", html)
    assert set(re.findall(r'href="#(glossary-.+?)"', html)) <= set(re.findall(r' id="(.+?)"', html))
    assert set(re.findall(r'<a href="#(\w+)"', html)) == set(
        re.findall(r'<section id="(\w+)"', html)
    )


@pytest.mark.quick
def test_the_summary_has_the_lessons_table_of_start_methods():
    lesson = section("12_when_workers_go_wrong", "Which start method?")
    rows = [line for line in lesson.splitlines() if line.startswith("|")]
    assert len(rows) == 7
    assert "\n".join(rows) in (NOTEBOOKS / "summary.md").read_text()


@pytest.mark.quick
def test_the_warning_that_the_lesson_quotes_is_in_torchs_docs():
    from torch.nn.parallel import DistributedDataParallel

    lesson = section("12_when_workers_go_wrong", "Which start method?")
    quoted = " ".join(line[2:] for line in lesson.splitlines() if line.startswith("> "))
    assert quoted.strip('"') in " ".join(DistributedDataParallel.__doc__.split())


@pytest.mark.quick
@pytest.mark.parametrize("stem", STEMS)
def test_a_lesson_has_its_parts_and_its_links_lead_somewhere(stem):
    text = "\n".join(cell.source for cell in make(stem, "learner").cells)
    assert text.startswith(f"# {int(stem[:2])}. ")
    for title in ("Without labkit", "Key points", "When this does not hold", "Further reading"):
        assert section(stem, title)
    assert "lab.questions()" in text
    asked = questions.of_lesson(labkit.lesson(stem).name)
    assert [sorted(answer.is_right for answer in one.answers) for one in asked] == [
        [False, False, True]
    ] * 3
    assert len({answer.why for one in asked for answer in one.answers}) == 9
    assert f"It takes about {schedule.in_fives(int(stem[:2]))} minutes" in text, (
        "Run tools/schedule.py."
    )
    assert re.search(r"!\[.{100,}\]\(drawings/", text)
    for file in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (NOTEBOOKS / file).exists(), file
    # Only terms are in bold, and each links to the glossary where a lesson first has it.
    for bold in re.findall(r"(?<![\[\w(])\*\*([A-Za-z][\w -]+)\*\*", text):
        assert {bold.lower(), bold.lower().removesuffix("s")} & terms().keys(), bold


@pytest.mark.quick
def test_the_drawings_are_those_that_their_code_draws():
    drawn = {f"{d.__name__.replace('_', '-')}.svg": d().svg() for d in draw.DRAWINGS}
    assert {f.name: f.read_text("utf-8") for f in NOTEBOOKS.glob("drawings/*")} == drawn


@pytest.mark.quick
def test_the_guides_schedules_are_those_of_the_lessons_and_fit_their_sessions():
    assert schedule.guide() == schedule.GUIDE.read_text("utf-8"), "Run tools/schedule.py."
    for title, longest in (("90 minutes", 85), ("Half a day", 200)):
        assert (
            sum(sum(schedule.minutes(*stop)) for stop in schedule.SESSIONS[title] if stop)
            <= longest
        )
