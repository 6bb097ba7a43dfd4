"""What each fix brings, and so the order in which to make them.

What ends a run comes first, then what spoils the training, and then what wastes time or memory, by the
share that it wastes.
"""

from typing import NamedTuple

from labkit.diagnose.findings.evidence import Evidence
from labkit.text import in_mib
from labkit.views.labels import duration

END_A_RUN = {
    *("hang", "worker-killed", "missing-main-guard", "unpicklable", "shared-memory-full"),
    *("too-many-open-files", "cuda-in-worker", "uneven-batches"),
}
_SPOIL_TRAINING = {
    "duplicate-samples": "each sample is read once in an epoch",
    "missing-samples": "every sample is trained on",
    "validation-leak": "a validation score that you can trust",
    "same-order-every-epoch": "a new order in every epoch",
    "repeated-randomness": "new random draws for every sample",
    "shared-file-offset": "each worker reads the records that it asked for",
    "shared-connection": "each worker gets the answers that it asked for",
    "stale-workers": "your change reaches the workers",
}
# What these waste is not measured.
_OTHERS = {
    "cuda-in-worker": "workers that neither fail on CUDA nor take GPU memory",
    "stray-gpu-context": "one context less on GPU 0",
    "idle-workers": "every worker reads",
    "workers-on-one-core": "the workers can use every core",
    "threads-oversubscribed": "threads no longer wait for cores",
}


class Saving(NamedTuple):
    """What a finding measured that its fix would save."""

    speedup: float = 1
    seconds: float = 0
    mib: float = 0


def gain_and_cost(code: str, saving: Saving, evidence: Evidence) -> tuple[str | None, float]:
    """Return the gain in words, and a cost by which findings can be sorted."""
    if code in END_A_RUN:
        return _OTHERS.get(code, "the job can run to its end"), 3
    if code in _SPOIL_TRAINING:
        return _SPOIL_TRAINING[code], 2
    meta = evidence.run.meta
    wall_s = meta.get("wall_s") or meta.get("so_far", (0,))[0]
    gains = {}
    if saving.speedup > 1:
        gains[f"up to {saving.speedup:.1f} times as fast, if all of that wait goes"] = (
            1 - 1 / saving.speedup
        )
    if saving.seconds and wall_s:
        gains[f"up to {duration(saving.seconds)} of this run's {wall_s:,.0f} s"] = (
            saving.seconds / wall_s
        )
    if saving.mib:
        gains[f"about {in_mib(saving.mib)} less memory"] = (
            saving.mib / evidence.run.memory_limit().mib
        )
    # Such a cause comes before the wait for data that follows from it.
    if code in _OTHERS:
        return _OTHERS[code], 1
    return ", and ".join(gains) or None, min(1, max(gains.values(), default=0))
