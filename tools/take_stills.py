"""Photographs the explorers of the numbered lessons, or of all. Then run `build_course.py --text`."""

import sys
import tempfile

from browser import jupyter_lab, press, run
from build_course import STILLS
from lesson_source import STEMS, make
from playwright.sync_api import expect

# The start methods that a lesson's picture sweeps. The others show what Run gives.
SWEEPS = dict.fromkeys(("05", "06", "07", "08", "13"), "fork, spawn")
SWEEPS |= {"00": "fork, spawn, forkserver", "02": "fork", "10": "fork"}

with tempfile.TemporaryDirectory() as folder, jupyter_lab(folder) as (page, _):
    STILLS.mkdir(exist_ok=True)
    page.set_viewport_size({"width": 1400, "height": 1900})
    marker = "labkit.doctor()"
    for stem in (stem for stem in STEMS if stem.startswith(tuple(sys.argv[1:]) or "")):
        cells = [cell for cell in make(stem, "solution").cells if cell.cell_type == "code"]
        (widget,) = (cell.source for cell in cells if cell.metadata.get("tags") == ["explorer"])
        run(page, marker, f"# {stem}\nexec({cells[0].source!r})\n{widget}")
        marker = stem
        page.wait_for_timeout(1000)
        explorer = page.locator(".labkit-explorer")
        expect(explorer).to_contain_text("Save script")
        if explorer.locator("tbody tr").count():  # An earlier lesson had the same explorer.
            press(explorer, "Clear")
        if methods := SWEEPS.get(stem[:2]):
            explorer.get_by_label("over", exact=True).fill("0, 1, 2")
            more = explorer.get_by_text("More ways to sweep and plot")
            more.click()
            explorer.get_by_label("also sweep").select_option("start_method")
            expect(explorer.get_by_label("also over")).to_have_value("fork, spawn, forkserver")
            explorer.get_by_label("also over").fill(methods)
            more.click()
        press(explorer, "Sweep" if methods else "Run")
        expect(explorer).to_contain_text("Done:", timeout=120_000)
        if stem.startswith("09"):  # Its picture compares two numbers of ranks.
            explorer.locator(".labkit-ranks .noUi-handle").press("ArrowLeft")
            press(explorer, "Run")
            expect(explorer.locator("tbody tr")).to_have_count(2)
            expect(explorer).to_contain_text("Done:")
        if stem.startswith("12"):
            explorer.get_by_label("preload_torch").check()
            press(explorer, "Run")
            expect(explorer.locator("tbody tr")).to_have_count(2, timeout=60_000)
            expect(explorer).to_contain_text("Done:", timeout=60_000)
        page.wait_for_timeout(1000)
        explorer.screenshot(path=STILLS / f"{stem}.png")
        shown = [image.get_attribute("alt") for image in explorer.locator("img").all()]
        words = " ".join(["The explorer's settings, above its pictures and its table.", *shown])
        (STILLS / f"{stem}.txt").write_text(words, encoding="utf-8")
