"""One look for every picture: colours, type sizes, and the labels that keep a figure honest."""

import io
import textwrap
from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labkit.lab.results import Results
from labkit.measure.tables.columns import MEASURES
from labkit.measure.tables.summary import BUSY_NOTE, PRELOADED_NOTE
from labkit.text import check_choice, counted

# The Okabe-Ito palette, which stays distinct under colour blindness. Blue, vermilion and green
# belong to the start methods, and mean nothing else.
METHODS = {"fork": ("#0072B2", "o"), "spawn": ("#D55E00", "s"), "forkserver": ("#009E73", "^")}
OTHERS = ("#E69F00", "#56B4E9", "#CC79A7", "#332288", "#F0E442", "#777777", "#000000")
GREY = "#999999"
ROLES = dict(zip(("worker", "rank", "producer", "forkserver"), OTHERS, strict=False))
SIZE = (8.0, 4.6)
NAMES = {
    "iter_s": "Time in iter(loader) (s)",
    "first_batch_s": "Time to first batch (s)",
    "later_first_batch_s": "Time to first batch, later epochs (s)",
    "shutdown_s": "Time to stop the workers (s)",
    "pickle_bytes": "Pickle per worker",
    "worker_uss_mib": "Private memory per worker, USS (MiB)",
    "worker_pss_mib": "PSS per worker (MiB)",
    "worker_rss_mib": "RSS per worker (MiB)",
    "worker_private_anon_mib": "Private anonymous memory per worker (MiB)",
    "total_pss_mib": "Memory of the whole job, PSS (MiB)",
    "total_uss_mib": "Private memory of the whole job, USS (MiB)",
    "peak_mib": "Peak memory of the whole job (MiB)",
    "queued_mib": "Batches in shared memory at the peak (MiB)",
    "total_rss_mib": "Sum of RSS (MiB)",
    "samples_per_s": "Samples per second",
    "steps_per_s": "Steps per second",
    "step_s": "Time per step (s)",
    "data_wait_s": "Time spent waiting for data (s)",
    "wait_share": "Share of the time spent waiting for data",
    "sync_share": "Share of the time spent waiting for other ranks",
    "gpu_busy_share": "Share of the time that the GPU was busy",
    "cuda_processes": "Processes with a CUDA context",
    "gpu_mib": "GPU memory of the job (MiB)",
}


def axes(ax: Axes | None, height: float = SIZE[1]) -> Axes:
    """Return the given Axes, or those of a new figure, in labkit's style."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(SIZE[0], height), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=12)
    ax.set_axisbelow(True)
    return ax


def png(draw: Callable[..., Any], results: Any, size: tuple[float, float] = SIZE) -> bytes:
    """Return a picture as PNG. It is drawn on a private Figure, which unlike pyplot is thread-safe."""
    return as_png(private_figure(draw, results, size))


def private_figure(draw: Callable[..., Any], results: Any, size: tuple[float, float]) -> Figure:
    figure = Figure(figsize=size, layout="constrained")
    draw(results, ax=figure.add_subplot())
    return figure


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def plain(text: object) -> str:
    """Return text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def finish(ax: Axes, results: Results, title: str, x: str, y: str = "", *, shows: str = "") -> Axes:
    """Add the title and axis names, and below them whatever a reader must know."""
    summary = results.summary
    remarks = [f"Recorded: {m}." for m in summary.loc[summary["recorded"].fillna(False), "machine"]]
    if (summary["device_used"] == "stand-in").any():
        remarks.append("Stand-in device: no GPU was used.")
    changed = any(word in shows for word in ("pss", "rss", "rank"))
    if changed and (summary["launcher"] == "warm").any():
        remarks.append("Warm launcher: rank memory, RSS and PSS differ from a cold start.")
    if shows.endswith("_s") and any(BUSY_NOTE in text for text in summary["notes"].dropna()):
        remarks.append("The machine was busy with other work.")
    if any(PRELOADED_NOTE in text for text in summary["notes"].dropna()):
        remarks.append("This Python's forkserver preloads the script, so its workers share torch.")
    if unfinished := int((summary["status"] != "ok").sum()):
        remarks.append(f"{counted(unfinished, 'run')} did not finish.")
    ax.set_title(title, fontsize=15, fontweight="bold", loc="left")
    ax.set_xlabel(x, fontsize=13)
    ax.set_ylabel(textwrap.fill(y, 28), fontsize=13)
    if remarks:
        ax.annotate(
            plain(textwrap.fill(" ".join(dict.fromkeys(remarks)), 75)),
            (0.5, 0),
            xycoords=ax.xaxis.label,
            xytext=(0, -5),
            textcoords="offset points",
            ha="center",
            va="top",
            fontsize=10,
            style="italic",
        )
    return ax


def nothing(ax: Axes, reason: object) -> None:
    text = textwrap.fill(f"Nothing to show: {reason}.", 45)
    ax.text(0.5, 0.5, plain(text), transform=ax.transAxes, ha="center", va="center", fontsize=13)
    ax.set(xticks=[], yticks=[])


def legend_beside(ax: Axes, **options: Any) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=11, **options)


def one_run(results: Results) -> Results:
    """Return the last run, which is the one that a picture of a single run shows."""
    return results[-1:]


def measured(results: Results, column: str) -> pd.DataFrame:
    """Return the summary's rows that have this figure, and whose figure holds."""
    check_choice("figure", column, MEASURES)
    summary = results.summary
    # A watched script is often stopped on purpose, and its figures hold up to there.
    stopped = summary["command"].notna() & summary["status"].isin(
        ["timeout", "cancelled", "running"]
    )
    return summary[((summary["status"] == "ok") | stopped) & summary[column].notna()]
