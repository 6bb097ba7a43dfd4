"""The room: learners' notes, the instructor's pages, and the slides."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from browser import cell, installed, jupyter_lab, run
from helpers import LABKIT, call, isolated, python, wait_for
from jupyter_client.manager import start_new_kernel
from playwright.sync_api import expect, sync_playwright

import labkit
from labkit.course.room import notes, overview
from labkit.course.room.page import Pages

FAILS = 'labkit.lesson("how-many-workers").check("workers-needed", lambda *_: 1 / 0)'
SIMULATED = """
import os, sys, time
from labkit.course.room.notes import Notebook, Point

number = int(sys.argv[1])
notebook = Notebook("start-here" if number % 3 else "how-many-workers")
notebook.note("opened")
notebook.note("prediction", "How many workers run?", "4" if number % 4 else "2")
for workers in (1, 2):
    notebook.note("run", "sweep", point=Point("fork", workers, 0.05, 12.0 + number / 10))
    notebook.note("run", "sweep", point=Point("spawn", workers, workers * (2 + number / 30), 160.0 + number))
while not os.path.exists("stop"):
    passed = bool(number % 5)
    notebook.note("check", "six-workers", "Passed." if passed else "Not yet. It counts per rank.", passed)
    time.sleep(0.5)
"""


def written():
    notes._writer._waiting.join()


def test_thirty_learners_and_two_kernels_and_a_failed_check_show_on_the_page(tmp_path):
    room = tmp_path / "room"
    with contextlib.ExitStack() as stack:
        stack.callback(Path("stop").touch)
        keeper = subprocess.Popen([*LABKIT, "room", room])
        stack.callback(keeper.wait)
        stack.callback(keeper.terminate)
        wait_for((room / "pages/projector.html").exists)

        def variables(name):
            return {**os.environ, "LABKIT_ROOM": str(room), "LABKIT_NAME": name}

        for number in range(30):
            writer = subprocess.Popen(
                [sys.executable, "-c", SIMULATED, str(number)], env=variables(f"seat {number}")
            )
            stack.callback(writer.wait)
            stack.callback(writer.terminate)
        manager, kernel = start_new_kernel(env=variables("<b>second</b>"))
        stack.callback(manager.shutdown_kernel, now=True)
        stack.callback(kernel.stop_channels)
        kernel.execute_interactive("import labkit; labkit.lesson(2)", timeout=120)
        lesson, _ = stack.enter_context(
            jupyter_lab(tmp_path / "lessons", LABKIT_ROOM=str(room), LABKIT_NAME="first")
        )
        run(lesson, "labkit.doctor()")
        expect(cell(lesson, "labkit.doctor()")).to_contain_text("noted under the name first")
        run(lesson, "lab.questions()")
        lesson.get_by_label("12", exact=True).check()
        expect(cell(lesson, "lab.questions()")).to_contain_text(
            "Not quite. That would be one set of 8"
        )
        page = lesson.context.browser.new_page(viewport={"width": 1280, "height": 900})
        page.goto((room / "pages/room.html").as_uri())
        expect(page.locator("h1")).to_contain_text("32 learners")
        expect(page.locator("body")).to_contain_text("six-workers: 6 failing, 24 passed")
        expect(page.locator("body")).to_contain_text(
            "How many ranks and workers run in all? (first answers)"
        )

        kernel.execute_interactive(FAILS, timeout=120)
        failed = time.time()
        row = page.locator("tr", has_text="<b>second</b>")
        expect(row).to_contain_text("ZeroDivisionError")
        print(f"The failed check showed after {time.time() - failed:.1f} s.")
        page.screenshot(path="room.png")
        page.goto((room / "pages/projector.html").as_uri())
        expect(page.locator("body")).to_contain_text("ZeroDivisionError")
        expect(page.get_by_role("img")).to_be_visible()
        page.screenshot(path="projector.png", full_page=True)
        assert not [
            name for name in ("seat 1", "second") if name in page.locator("body").inner_text()
        ]


@pytest.mark.quick
def test_a_prediction_counts_only_before_its_result_and_a_question_only_at_first(monkeypatch):
    Pages(Path("room"))
    monkeypatch.setenv("LABKIT_ROOM", "room")
    lab = labkit.lesson(0)
    guess = lab.predict("How many?", {"few": 2, "many": 9})
    guess._choose("many")
    guess._choose("few")
    guess.compare(5, "workers")
    guess._choose("many")
    quiz = lab.questions()
    for choice in ("32", "36"):
        quiz._choose(quiz.questions[0], choice)
    written()
    spreads = overview.spreads(overview.learners(notes.Reader(Path("room")).notes()))
    assert [spread.counts for spread in spreads] == [[("32", 1)], [("few", 1)]]


@pytest.mark.quick
@pytest.mark.linux("it makes a named pipe")
def test_damaged_notes_are_passed_over_and_the_projector_shows_no_name(monkeypatch):
    pages = Pages(Path("room").absolute())
    Path("room/a.jsonl").write_bytes(
        b'\xff\x00{"t": 1}\n[]\n'
        + b"[" * 10**5
        + b'\n{"t":1,"name":"x","lesson":"none","kind":"opened"}'
    )
    Path("room/b.jsonl").mkdir()
    os.mkfifo("room/c.jsonl")
    monkeypatch.setenv("LABKIT_ROOM", str(pages.folder))
    monkeypatch.setenv("LABKIT_NAME", "seat9")
    notes.Notebook("start-here").note("check", "<script>", "Seat9 broke /home/login9/a.py {{ 1 }}")
    written()
    pages.write()
    own, projected = (Path(f"room/pages/{name}.html").read_text() for name in ("room", "projector"))
    assert ("1 learner " in own, "&lt;script&gt;" in own, "{{ 1 }}" in own) == (True, True, True)
    assert "… broke … {{ 1 }}" in projected
    assert "seat9" not in projected.lower()


@pytest.mark.parametrize("trouble", ["missing", "a file", "full"])
def test_a_room_that_does_not_work_never_disturbs_a_learner(trouble):
    source = f"import labkit, time; print({FAILS}); time.sleep(0.3)"
    command = ["env", "LABKIT_ROOM=room", sys.executable, "-c", source]
    if trouble == "a file":
        Path("room").touch()
    elif trouble == "full":
        Path("room").mkdir()
        command = isolated(
            "mount -t tmpfs -o size=4k none room && head -c 4096 /dev/zero > room/fill", command
        )
    done = call(command)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Not yet. Your function raised ZeroDivisionError" in done.stdout


def test_no_learner_can_change_list_or_speak_for_anothers_notes():
    if os.geteuid():
        pytest.skip("it takes root to act as two users")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        pages = Pages(Path(folder, "room"))
        as_user = """
            import os, pathlib, encodings.utf_8
            from labkit.course.room import notes
            os.environ.update(LABKIT_ROOM={room!r}, LABKIT_NAME="same")
            os.setgroups([]); os.setgid({user}); os.setuid({user})
            notes.Notebook("start-here").note("opened")
            notes._writer._waiting.join()
            refused = 0
            for attempt in (os.unlink, lambda f: open(f, "a"), lambda f: os.listdir(os.path.dirname(f))):
                try:
                    attempt({other!r})
                except PermissionError:
                    refused += 1
            print(refused)
            """
        room = str(pages.folder)
        assert python(as_user.format(room=room, user=61001, other=f"{room}/pages/room.html")) == "3"
        (first,) = pages.folder.glob("*.jsonl")
        assert python(as_user.format(room=room, user=61002, other=str(first))) == "3"
        names = [learner.name for learner in overview.learners(notes.Reader(pages.folder).notes())]
        assert names == ["same (user 61001)", "same (user 61002)"]


@pytest.mark.quick
def test_a_folder_with_other_files_is_not_opened_to_everyone():
    Path("work").mkdir(mode=0o700)
    Path("work/thesis.tex").touch()
    before = Path("work").stat().st_mode
    done = call([*LABKIT, "room", "work", "--once"])
    assert (done.returncode, "holds other files" in done.stderr) == (2, True)
    assert Path("work").stat().st_mode == before


def test_the_slides_and_the_handouts_questions_work_with_no_network_and_every_slide_fits():
    assert call([*LABKIT, "slides"]).returncode == call([*LABKIT, "handout"]).returncode == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=installed())
        page = browser.new_context(offline=True, viewport={"width": 1280, "height": 720}).new_page()
        asked = []
        page.on("request", lambda request: asked.append(request.url.partition(":")[0]))
        titles = []
        for deck in sorted(Path("slides").absolute().iterdir()):
            page.goto(deck.as_uri())
            titles += page.locator("h2").all_inner_texts()
            too_tall = (
                "all => all.filter(s => s.scrollHeight > s.clientHeight + 1).map(s => s.innerText)"
            )
            assert page.locator("section, main").evaluate_all(too_tall) == []
            assert all(page.locator("aside").all_text_contents())
            page.keyboard.press("ArrowRight")
            expect(page.locator("section").nth(1)).to_be_in_viewport(ratio=0.99)
            page.keyboard.press("n")
            expect(page.locator("aside").first).to_contain_text(
                "After this lesson they can", use_inner_text=True
            )
        assert titles.count("Key points") == 14
        assert titles.count("Predict") == titles.count("Result") >= 14
        page.goto(Path("handout.html").absolute().as_uri())
        explanation = page.get_by_text("Workers never run the model")
        expect(explanation).to_be_hidden()
        page.get_by_text("Each trains on a part of the batch").click()
        expect(explanation).to_be_visible()
        assert set(asked) <= {"file", "data"}
