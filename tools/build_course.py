"""Rebuilds the generated notebooks and the recorded results.

python tools/build_course.py 01 04      run those lessons (or all), and save what they measured
python tools/build_course.py --text     after a change to prose alone: keep the outputs
"""

import base64
import json
import os
import sys
import tempfile
import threading
from datetime import datetime
from pathlib import Path

import nbformat
import psutil
import write_recording
from lesson_source import NOTEBOOKS, STEMS, make
from matplotlib.figure import Figure
from nbclient import NotebookClient

import labkit
from labkit.course import pages
from labkit.measure.host import gpu, machine, memory
from labkit.measure.tables.summary import describe_machine

WIDGET = "application/vnd.jupyter.widget-view+json"
# A picture's plain text becomes what it shows, and then its alt text.
DESCRIBE = "import labkit.plot.alt_text as _alt; _alt.Figure.__repr__ = _alt.words"
STILLS = Path(__file__).with_name("stills")


def execute(stem: str) -> nbformat.NotebookNode:
    notebook = make(stem, "solution")
    saving = f"import runpy; runpy.run_path({write_recording.__file__!r})"
    saving += "['replace'](lab.name, lab.measured)"
    notebook.cells.append(nbformat.v4.new_code_cell(saving))
    peaks, done = [0.0], threading.Event()

    def follow_memory() -> None:
        while not done.wait(1):
            family = psutil.Process().children(recursive=True)
            peaks.append(sum(r.figures.pss for p in family if (r := memory.read(p.pid, {}))))

    threading.Thread(target=follow_memory, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        place = {"metadata": {"path": folder}}
        options = [f"--IPKernelApp.exec_lines={DESCRIBE}"]
        client = NotebookClient(notebook, timeout=300, resources=place, extra_arguments=options)
        client.execute(env={**os.environ, "LABKIT_NAME": "example", "LABKIT_ROOM": ""})
    done.set()
    notebook.cells.pop()
    stamps = [c.metadata.pop("execution") for c in notebook.cells if "execution" in c.metadata]
    seconds = [
        (
            datetime.fromisoformat(s["iopub.status.idle"])
            - datetime.fromisoformat(s["iopub.status.busy"])
        ).total_seconds()
        for s in stamps
    ]
    print(
        f"| {stem} | {sum(seconds):.0f} | {max(seconds):.0f} | {max(peaks) / 1024:.1f} |",
        flush=True,
    )
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell, cell_s in zip(code, seconds, strict=True):
        cell.metadata["seconds"] = round(cell_s, 1)
    notebook.metadata["peak_gib"] = round(max(peaks) / 1024, 1)
    notebook.metadata["recorded_on"] = describe_machine(machine.describe(), gpu.read())
    return notebook


def still(output: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """An output as a code host shows it: no widget, no path, and only a progress bar's last state."""
    output.get("data", {}).pop(WIDGET, None)
    if "text" in output:
        text = output.text.replace("\0", "")  # torch ends its message about a bus error with one.
        output.text = write_recording.without_paths(text.rstrip("\r").rpartition("\r")[2])
    for kind in {"text/plain", "text/html"} & output.get("data", {}).keys():
        output.data[kind] = write_recording.without_paths(output.data[kind])
    if "image/png" in output.get("data", {}):
        output.metadata["image/png"] = {"alt": output.data["text/plain"]}
    return output


def save_solution(stem: str, executed: nbformat.NotebookNode) -> None:
    notebook = make(stem, "solution")
    code = [[cell for cell in nb.cells if cell.cell_type == "code"] for nb in (notebook, executed)]
    if [cell.source for cell in code[0]] != [cell.source for cell in code[1]]:
        sys.exit(f"The code of {stem} has changed, so it must be run again: leave out --text.")
    for cell, ran in zip(*code, strict=True):
        outputs = []
        for output in ran.outputs:
            if outputs and "text" in output and outputs[-1].get("name") == output.name:
                outputs[-1].text += output.text
            elif output.get("data", {}).get("text/plain") != "":  # Not what a run's progress left.
                outputs.append(output)
        cell.outputs, cell.execution_count = list(map(still, outputs)), ran.execution_count
        cell.metadata["seconds"] = ran.metadata["seconds"]
        picture = STILLS / f"{stem}.png"
        if "explorer" in cell.metadata.get("tags", []) and picture.with_suffix(".txt").exists():
            data = {"image/png": base64.b64encode(picture.read_bytes()).decode()}
            data["text/plain"] = picture.with_suffix(".txt").read_text(encoding="utf-8")
            cell.outputs = [still(nbformat.v4.new_output("display_data", data))]
    notebook.metadata["peak_gib"] = executed.metadata["peak_gib"]
    notebook.metadata["recorded_on"] = where = executed.metadata["recorded_on"]
    label = f"*Solutions. The outputs were recorded on: {where}. Widgets are still pictures.*"
    notebook.cells.insert(0, nbformat.v4.new_markdown_cell(label, id="recorded-on"))
    nbformat.write(notebook, NOTEBOOKS / "solutions" / f"{stem}.ipynb")


def draw_headline() -> None:
    """The README's pictures, from the recordings of two lessons."""
    results = labkit.recorded("start-methods", "gpu", "many-workers")
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    labkit.plot.memory_per_worker(results, figure.add_subplot(121))
    labkit.plot.startup_time(results, figure.add_subplot(122))
    figure.savefig(NOTEBOOKS.parent / "docs" / "headline.png", dpi=90)
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.get_layout_engine().set(rect=(0, 0, 0.98, 1))  # The label below is wider than its plot.
    left, right = figure.subplots(1, 2)
    photos = labkit.recorded("how-many-workers", step="more-workers").where(num_workers=2)
    labkit.plot.steps(photos, left, count=12)
    labkit.plot.speed(labkit.recorded("how-many-workers", "gpu", "resnet"), right)
    right.set_title("A ResNet on a GPU", loc="left", size=15, weight="bold")
    figure.savefig(NOTEBOOKS.parent / "docs" / "workers.png", dpi=90)


if __name__ == "__main__":
    if "--text" not in sys.argv and not gpu.why_no_cuda():
        sys.exit('The "cpu" recordings use the stand-in. Hide the GPU with CUDA_VISIBLE_DEVICES=""')
    numbers = tuple(word for word in sys.argv[1:] if word != "--text")
    for stem in (stem for stem in STEMS if stem.startswith(numbers or "")):
        nbformat.write(make(stem, "learner"), NOTEBOOKS / f"{stem}.ipynb")
        solution = NOTEBOOKS / "solutions" / f"{stem}.ipynb"
        save_solution(stem, nbformat.read(solution, 4) if "--text" in sys.argv else execute(stem))
        if "one_copy" in stem and "--text" not in sys.argv:
            pages.RECORDING.write_text(json.dumps(pages.measure(), indent=1) + "\n")
    draw_headline()
