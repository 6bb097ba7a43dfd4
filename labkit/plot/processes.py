"""Pictures of what each process of one run did: start-up, samples read, and GPUs held."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from labkit.lab.results import Results
from labkit.measure.tables.columns import PHASES
from labkit.plot import style

_PHASES = ("pickling", "process start", "imports", "unpickling", "set-up", "idle", "first fetch")
_PHASE_COLOURS = (*(style.OTHERS[i] for i in (0, 5, 1, 2, 4)), "#E4E4E4", "#000000")
_MAX_ROWS = 32


def timeline(results: Results, ax: Axes | None = None, *, epoch: int = 0) -> Axes:
    """Draw one bar per worker, split by phase, from its rank's call to `iter`."""
    run = style.one_run(results)
    rows = run.workers[run.workers["epoch"] == epoch]
    rows = rows[rows["loader"].isin(rows["loader"][:1])].sort_values(["rank", "worker"])[:_MAX_ROWS]
    ax = style.axes(ax, height=max(3.2, 1.8 + 0.4 * len(rows)))
    left = rows["began_s"]
    for phase, name, colour in zip(PHASES, _PHASES, _PHASE_COLOURS, strict=True):
        ax.barh(range(len(rows)), rows[phase].fillna(0), 0.7, left=left, color=colour, label=name)
        left = left + rows[phase].fillna(0)
    ax.set_yticks(range(len(rows)), [_process_name(row) for row in rows.itertuples()])
    ax.set_ylim(max(3, len(rows)) - 0.5, -0.5)
    if rows.empty:
        style.nothing(ax, f"no worker was started in epoch {epoch}")
        return style.finish(ax, run, "Worker start-up", "")
    ax.set_xlim(0, 1.02 * left.max())
    style.legend_beside(ax)
    title = f"Worker start-up under {rows['start_method'].iloc[0]}"
    return style.finish(ax, run, title, "Time since iter(loader) (s)", shows="began_s")


def samples(
    results: Results, ax: Axes | None = None, *, epoch: int = 0, loader: int | None = None
) -> Axes:
    """Draw which reader got which sample. The bottom row shows overlap, padding and gaps."""
    run = style.one_run(results)
    read = run.samples[run.samples["epoch"] == epoch]
    read = read[read["loader"].isin(read["loader"][:1] if loader is None else [loader])]
    readers = list(read.groupby(["rank", "worker"], dropna=False))[:_MAX_ROWS]
    ax = style.axes(ax, height=max(2.9, 2.1 + 0.4 * len(readers)))
    if read.empty:
        style.nothing(ax, f"no sample indices were recorded for epoch {epoch}")
        return style.finish(ax, run, "Who read which sample", "")
    stride = int(read["stride"].max())
    kept = read.loc[(read["sample_id"] % stride == 0) & (read["sample_id"] >= 0), "sample_id"]
    mine = f"loader == {read['loader'].iloc[0]}"
    about = run.table("loaders").query(mine)
    passes = run.epochs.query(f"{mine} and epoch == {epoch}")
    size = max(int(kept.max()) + 1, int(about["length"].fillna(0).max()))
    if run.summary["dataset"].iloc[0] == "stream":
        size = int(run.summary["samples"].iloc[0])
    cells = min(-(-size // stride), 100)

    def strip(row: float, ids: Any, colour: str, shaded: bool = False) -> None:
        """Where one block stands for several samples, a shaded one is as dark as its share."""
        width = size / cells
        blocks, counts = np.unique(np.asarray(ids, float) // width, return_counts=True)
        shares = np.minimum(1, counts * stride / width) if shaded else np.ones(len(blocks))
        spans = [(block * width - 0.5, width * 0.88) for block in blocks]
        colours = [(colour, share) for share in shares]
        ax.broken_barh(spans, (row - 0.38, 0.76), facecolors=colours, lw=0)

    names = []
    for row, ((rank, worker), its_rows) in enumerate(readers):
        strip(row, kept[kept.index.isin(its_rows.index)], style.OTHERS[3], shaded=True)
        names.append(f"rank {rank}" + ("" if pd.isna(worker) else f", worker {worker}"))
        names[-1] += f": {len(its_rows):,}" if stride == 1 else ""
    times = kept.value_counts()
    everything = np.arange(0, size, max(stride, stride * (size // stride // 10**6)))
    kinds = {
        "read once": (times.index[times == 1].to_numpy(), "#BBBBBB"),
        "read more than once": (times.index[times > 1].to_numpy(), style.OTHERS[0]),
        "never read": (np.setdiff1d(everything, times.index), "#000000"),
    }
    if len(passes) < about["world_size"].max() or not passes["complete"].fillna(False).all():
        kinds["not seen yet"] = kinds.pop("never read")[0], "#EEEEEE"
    for ids, colour in kinds.values():
        strip(len(names) + 0.3, ids, colour)
    ax.set_yticks([*range(len(names)), len(names) + 0.3], [*names, "all together"])
    ax.set(xlim=(-0.5, size - 0.5), ylim=(len(names) + 0.9, -0.6))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    handles = [
        Patch(color=colour, label=f"{name}: {len(ids):,}") for name, (ids, colour) in kinds.items()
    ]
    style.legend_beside(ax, handles=handles, title="All together")
    name = (
        "Sample index"
        + ("; darker: more of them were read" if size > cells else "")
        + (f" (every {stride}th is counted)" if stride > 1 else "")
    )
    return style.finish(ax, run, f"Who read which sample in epoch {epoch}", name)


def gpu_processes(results: Results, ax: Axes | None = None) -> Axes:
    """Draw processes per device, as `nvidia-smi` lists them, with their roles and causes."""
    run = style.one_run(results)
    rows = run.gpus.sort_values(["device", "role", "rank", "worker"])[:_MAX_ROWS]
    ax = style.axes(ax, height=max(2.6, 1.7 + 0.5 * len(rows)))
    sized = len(rows) > 0 and rows["gpu_mib"].notna().all()
    widths = rows["gpu_mib"] if sized else pd.Series(1.0, rows.index)
    colours = [style.ROLES.get(role, style.GREY) for role in rows["role"]]
    colours = [
        "black" if stray else colour for stray, colour in zip(rows["stray"], colours, strict=True)
    ]
    bars = ax.barh(range(len(rows)), widths, 0.7, color=colours)
    if sized and rows["tensor_mib"].notna().all():
        ax.barh(range(len(rows)), rows["tensor_mib"], 0.7, fill=False, hatch="//", label="tensors")
        ax.legend(frameon=False, loc="lower right")
    causes = rows["cuda_cause"].fillna("cause not seen") + "\n" + rows["cuda_where"].fillna("")
    ax.bar_label(bars, [style.plain(cause) for cause in causes], fontsize=10, padding=6)
    names = [f"GPU {row.device}: {_process_name(row)}\nPID {row.pid}" for row in rows.itertuples()]
    ax.set_yticks(range(len(rows)), names, fontsize=11)
    ax.invert_yaxis()
    for boundary in np.flatnonzero(np.diff(rows["device"].to_numpy(float))):
        ax.axhline(boundary + 0.5, color="black", lw=1)
    if rows.empty:
        style.nothing(ax, "no process has a CUDA context")
    else:
        ax.set_xlim(0, widths.max() * (2.2 if sized else 4))
    if not sized:
        ax.set_xticks([])
    name = "GPU memory (MiB)" if sized else "One block per context; its size was not measured"
    return style.finish(ax, run, "Who is on each GPU, and why", name)


def _process_name(row: Any) -> str:
    rank = "" if pd.isna(row.rank) else f"rank {row.rank}"
    if row.role == "worker":
        return f"worker {row.worker} of {rank or 'producer'}"
    return rank if row.role == "rank" else row.role
