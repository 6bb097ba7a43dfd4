import itertools
import re
import urllib.error
import urllib.request

import ipykernel
import psutil
import pytest
from browser import cell, jupyter_lab, press, run
from helpers import FIXTURES, full, running, wait_for
from playwright.sync_api import expect

import labkit


def test_a_learner_works_through_the_first_lesson(tmp_path):
    with jupyter_lab(tmp_path / "mes leçons") as (page, server):
        assert server["url"].startswith("http://127.0.0.1:")
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{server['url']}api/contents")

        run(page, "labkit.doctor()")
        run(page, "lab.predict(")
        page.get_by_label("4", exact=True).check()
        run(page, "first = lab.run(")
        expect(cell(page, "first = lab.run(")).to_contain_text("worker 1")
        run(page, "guess.compare(")
        expect(cell(page, "guess.compare(")).to_contain_text("You predicted that.")

        run(page, "mine = ")
        run(page, "lab.check(")
        expect(cell(page, "lab.check(")).to_contain_text("Not yet.")
        page.get_by_text("Hint", exact=True).first.click()
        expect(page.get_by_text("Every rank has its own")).to_have_count(
            2
        )  # Rendered, and as source.
        run(page, "mine = ", "mine = experiment.replace(ranks=3)")
        run(page, "lab.check(")
        expect(cell(page, "lab.check(")).to_contain_text("Passed.")

        run(page, "lab.explorer(")
        explorer = page.locator(".labkit-explorer")
        samples = explorer.locator(".labkit-samples input")
        samples.fill("0")
        press(explorer, "Run")
        expect(explorer).to_contain_text("samples=0 is not valid")

        samples.fill("3000")
        explorer.locator(".labkit-start_method select").select_option("fork")
        explorer.locator(".labkit-num_workers [class*=-handle]").press("ArrowLeft")
        explorer.get_by_text("More settings").click()
        explorer.get_by_label("persistent_workers").check()
        press(explorer, "Run")
        expect(explorer).to_contain_text("Done: 1 of 1")
        expect(explorer).to_contain_text(
            "num_workers=1, start_method='fork', launcher='warm', samples=3000, persistent_workers=True"
        )
        expect(explorer.locator("img:visible")).to_have_count(2)
        page.wait_for_function(
            "[...document.querySelectorAll('.labkit-explorer img')].every(i => i.naturalWidth > 500)"
        )

        # The widgets work while a cell is running. Before ipykernel 7, clicks wait for the cell.
        if ipykernel.version_info < (7,):
            (tmp_path / "mes leçons/go").touch()
        run(
            page,
            "results.summary[[",
            "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)",
        )
        page.get_by_label("2", exact=True).check()
        explorer.get_by_label("over", exact=True).fill("0, 2")
        press(explorer, "Sweep")
        expect(explorer).to_contain_text("Done: 2 of 2")
        (tmp_path / "mes leçons/go").touch()

        # And cells run while the widget is working.
        samples.fill("300000")
        explorer.locator(".labkit-batch_size input").fill("1")
        press(explorer, "Run")
        expect(explorer).to_contain_text("Live,")
        expect(explorer).to_contain_text("worker 0")
        run(
            page,
            "os.path.exists('go')",
            "print('runs:', len(explorer.results.summary), guess.choice)",
        )
        expect(cell(page, "print('runs:'")).to_contain_text("runs: 3 2")
        family = psutil.Process(server["pid"]).children(recursive=True)
        press(explorer, "Cancel")
        expect(explorer).to_contain_text("Cancelled: 0 of 1")
        wait_for(lambda: len(running(family)) == 2, 10)  # The kernel and its warm server.
    wait_for(lambda: not running(family), 10)


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lessons")) as (page, _):
        page.set_viewport_size({"width": 1366, "height": 1500})
        run(page, "labkit.doctor()")
        yield page


def interrupt(page):
    page.get_by_role("button", name="Interrupt the kernel").first.click()


_labels = itertools.count()


def new_explorer(page):
    """The same call would give the same explorer, so each has a label of its own."""
    call = f"lab.explorer(experiment.replace(label='{next(_labels)}'))"
    run(page, "lab.explorer(", call)
    explorer = page.locator(".labkit-explorer")
    expect(explorer).to_contain_text("Pick settings")
    return explorer


def test_an_explorers_runs_and_settings_outlast_shift_enter(lesson):
    explorer = new_explorer(lesson)
    explorer.locator(".labkit-samples input").fill("1234")
    press(explorer, "Run")
    expect(explorer).to_contain_text("Done: 1 of 1")
    prompt = cell(lesson, "lab.explorer(").locator(".jp-InputPrompt")
    before = prompt.inner_text()
    run(lesson, "lab.explorer(")
    expect(prompt).not_to_have_text(re.compile(rf"{re.escape(before)}|\*"))
    expect(explorer.locator(".labkit-samples input")).to_have_value("1234")
    expect(explorer.locator("img:visible")).to_have_count(2)


def test_a_learner_changes_saves_edits_and_runs_the_script(lesson):
    explorer = new_explorer(lesson)
    script = explorer.locator(".labkit-script")
    expect(script.get_by_text("loader = DataLoader(")).to_be_visible()
    explorer.locator(".labkit-num_workers [class*=-handle]").press("ArrowLeft")
    expect(script.locator(".labkit-added:visible")).to_have_text([re.compile("num_workers=1,")])
    expect(script.locator(".labkit-removed:visible")).to_have_text([re.compile("num_workers=2,")])
    press(explorer, "Run")
    expect(explorer).to_contain_text("Done: 1 of 1")

    press(explorer, "Save script")
    expect(explorer).to_contain_text("Saved train.py.")
    lesson.locator(".jp-DirListing-item", has_text="train.py").dblclick()
    editor = lesson.locator(".jp-FileEditor:visible")
    editor.locator(".cm-line", has_text="num_workers=1,").click()
    for key in ("End", "ArrowLeft", "Backspace", "3", "Control+s"):
        lesson.keyboard.press(key)
    expect(lesson.locator(".lm-TabBar-tab", has_text="train.py")).not_to_have_class(
        re.compile("jp-mod-dirty")
    )
    lesson.locator(".lm-TabBar-tab", has_text=".ipynb").click()
    press(explorer, "Run file")
    expect(explorer.locator("tbody tr")).to_have_count(2)
    expect(explorer.locator("tbody tr").last).to_contain_text(
        re.compile(r"3\s+train.py\s+2\s+fork\s+ok")
    )
    expect(explorer).to_contain_text("Done: 1 of 1")
    for picture in explorer.locator("img").all():
        expect(picture).to_have_attribute("alt", re.compile(r"fork, train.py, at \d"))
    assert explorer.locator("img").count() == 2


def test_a_prediction_outlasts_shift_enter(lesson):
    run(lesson, "lab.predict(")
    lesson.get_by_label("more than 4", exact=True).check()
    prompt = cell(lesson, "lab.predict(").locator(".jp-InputPrompt")
    before = prompt.inner_text()
    lesson.keyboard.press("Shift+Enter")
    expect(prompt).not_to_have_text(re.compile(rf"{re.escape(before)}|\*"))
    expect(lesson.get_by_label("more than 4", exact=True)).to_be_checked()
    run(lesson, "guess.compare(", "guess.compare(4, 'workers')")
    expect(cell(lesson, "guess.compare(")).to_contain_text("You predicted “more than 4”.")


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("source", "doing"),
    [
        ("lab.run(slow)", "Running 1 job"),
        ("lab.sweep(slow, ranks=[1, 2])", "Running 2 jobs"),
        ("lab.check('six-workers', slow)", "Checking your answer"),
        ("lab.watch('slow.py')", "Watching slow.py"),
    ],
)
def test_a_waiting_cell_shows_its_processes_and_an_interrupt_is_a_sentence(lesson, source, doing):
    script = "import time, torch\nfor _ in torch.utils.data.DataLoader(range(99), num_workers=1):"
    script += " time.sleep(1)"
    prepare = f"slow = experiment.replace(sleep_s=9); open('slow.py', 'w').write({script!r})"
    run(lesson, "first = ", f"{prepare}; first = {source}")
    output = cell(lesson, "first = ").locator(".jp-OutputArea")
    expect(output).to_contain_text(re.compile(rf"{doing}: [1-9]\d* s so far"))
    expect(output).to_contain_text("worker 0")
    assert not output.locator("[data-mime-type='application/vnd.jupyter.stderr']").count()
    if "sweep" in source:  # Its bar moves before the first run has ended.
        expect(output).to_contain_text(re.compile("█.* 0/2 runs"))
    interrupt(lesson)
    expect(cell(lesson, "first = ").locator(".jp-InputPrompt")).not_to_contain_text("*")
    if "watch" not in source:  # A watched script comes back with its report.
        expect(output).to_contain_text("Stopped. labkit.last_results()")
    assert len(output.inner_text().strip().splitlines()) <= 3


def test_a_sweep_outlasts_an_interrupt_and_its_cell_and_cancel_adds_only_a_row(lesson):
    explorer = new_explorer(lesson)
    press(explorer, "Run")
    expect(explorer).to_contain_text("Done: 1 of 1")
    pictures = [image.get_attribute("src") for image in explorer.locator("img").all()]
    explorer.locator(".labkit-samples input").fill("900000")
    explorer.get_by_text("More settings").click()
    explorer.locator(".labkit-batch_size input").fill("1")
    press(explorer, "Sweep")
    interrupt(lesson)
    expect(explorer).to_contain_text("Cancel stops it. Interrupting the kernel does not.")

    prompt = cell(lesson, "lab.explorer(").locator(".jp-InputPrompt")
    before = prompt.inner_text()
    run(lesson, "lab.explorer(")
    expect(prompt).not_to_have_text(re.compile(rf"{re.escape(before)}|\*"))
    expect(explorer).to_contain_text("Running 1 of")
    expect(explorer.locator("tbody tr")).to_have_count(1)

    press(explorer, "Cancel")
    expect(explorer).to_contain_text("Cancelled: 0 of")
    expect(explorer.locator("tbody tr").last).to_contain_text("cancelled")
    assert [image.get_attribute("src") for image in explorer.locator("img").all()] == pictures
    assert not re.search("is missing|was cancelled", explorer.inner_text())
    table = explorer.locator("table")
    assert table.evaluate("t => t.parentNode.scrollWidth <= t.parentNode.clientWidth")


@full
def test_after_a_restart_the_first_cell_is_enough_and_what_varies_is_the_x_axis(lesson):
    lesson.get_by_role("button", name="Restart the kernel", exact=True).first.click()
    lesson.locator(".jp-Dialog .jp-mod-accept").click()
    run(lesson, "labkit.doctor()")
    expect(cell(lesson, "labkit.doctor()").locator(".jp-InputPrompt")).to_have_text("[1]:")
    run(lesson, "mine = ", "mine = experiment.replace(ranks=3)")
    run(lesson, '"six-workers"')
    expect(cell(lesson, '"six-workers"')).to_contain_text("Passed.")
    explorer = new_explorer(lesson)
    tooltip = explorer.locator(".labkit-start_method [title*='How workers start']")
    expect(tooltip.first).to_be_visible()
    for rows, samples in enumerate(("2000", "9000"), 1):
        explorer.locator(".labkit-samples input").fill(samples)
        press(explorer, "Run")
        expect(explorer.locator("tbody tr")).to_have_count(rows)
        expect(explorer).to_contain_text("Done: 1 of 1")
    picture = explorer.locator("img").first
    expect(picture).to_have_attribute("alt", re.compile("against samples"))
    explorer.get_by_text("More ways to sweep and plot").click()
    explorer.get_by_label("x axis").select_option("num_workers")
    expect(picture).to_have_attribute("alt", re.compile("samples=2000.*samples=9000"))


def test_a_saved_report_holds_on_a_phone(lesson, tmp_path):
    labkit.load(FIXTURES / "three_faults/before.zip").report().save(tmp_path / "report.html")
    page = lesson.context.browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    tree = page.locator("pre", has_text="process (MiB)")
    assert tree.evaluate(
        "p => p.scrollWidth <= p.clientWidth && getComputedStyle(p).whiteSpace == 'pre'"
    )
    page.get_by_role("link", name="Lesson 4: Does DDP split my data?").first.click()
    expect(page.get_by_text("DDP averages gradients.")).to_be_in_viewport()


def test_a_drawing_shows_and_a_replay_steps_and_plays(lesson):
    drawing = lesson.locator("img[alt^='The launcher starts rank 0']")
    lesson.wait_for_function("image => image.naturalWidth == 860", arg=drawing.element_handle())
    source = "lab.replay(labkit.recorded('inside-a-dataloader', step='slow-steps'))"
    run(lesson, "lab.script(experiment)", source)
    player = lesson.locator(".labkit-player")
    caption = player.get_by_role("status")
    expect(caption).to_contain_text("has started the workers")
    first = player.locator("img").get_attribute("src")
    press(player, "Next")
    expect(caption).not_to_contain_text("has started the workers")
    press(player, "Back")
    expect(player.locator("img")).to_have_attribute("src", first)
    press(player, "Play")
    expect(caption).to_contain_text("has read batch")
    press(player, "Pause")
    assert player.locator("img").get_attribute("src") != first
