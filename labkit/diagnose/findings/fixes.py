"""The fixes that are safe only in some jobs, each worded for the job at hand.

tests/test_fixes.py applies them to real jobs, on each framework.
"""

from labkit.measure.tables.rows import Loader
from labkit.text import listed

GET_SHARED_LIST = (
    "If the script's environment lacks labkit, run `pip install --no-deps .` there, in your clone "
    "of labkit: the package of that name on PyPI is someone else's."
)
MAP_IN_WORKERS = (
    "Open a mapped file on first use in each worker, not in __init__: a worker that is not forked "
    "gets a whole copy of an np.memmap attribute."
)
_TAKE_ALL = {"BatchSampler", "RandomSampler", "SequentialSampler", "_RepeatSampler"}


def split_indices(loader: Loader, trains: bool) -> str:
    """Return how to give each rank its own samples, and keep what the sampler chooses."""
    if loader.replicas:
        return "Give every rank's DistributedSampler the same seed and epoch, and its own rank."
    if loader.draws:
        return (
            "Keep the sampler, since a DistributedSampler in its place would draw otherwise. Give "
            "it generator=torch.Generator().manual_seed(seed + rank), and divide its num_samples "
            "by the number of ranks."
        )
    if not set(loader.samplers or ()) <= _TAKE_ALL:
        return (
            "Keep what your sampler chooses, which a DistributedSampler in its place would discard. "
            "Let it make the same list on every rank, from a generator of its own. Cut that list to "
            "a multiple of world_size, and yield list[rank::world_size]."
        )
    if loader.framework == "lightning":
        return (
            "Leave use_distributed_sampler=True. Lightning then adds a DistributedSampler, and "
            "tells it each epoch."
        )
    if loader.shuffles:
        return (
            "Replace shuffle=True with sampler=DistributedSampler(dataset), and call "
            "sampler.set_epoch(epoch) before each epoch. DDP does not split the data."
        )
    fix = "Give the loader sampler=DistributedSampler(dataset, shuffle=False)."
    return f"{fix} DDP does not split the data." if trains else f"{fix} {COUNT_ONCE}"


COUNT_ONCE = (
    "For an exact score, return each sample's index with it, gather the results of all ranks, and "
    "count each index once."
)


def reseed_workers(loader: Loader, path: str) -> str:
    """Return how to keep a rank's workers, or its epochs, from drawing the same numbers."""
    fix = (
        "Seed it in each worker, in worker_init_fn or on its first use there, with "
        "torch.utils.data.get_worker_info().seed % 2**32."
    )
    if path.startswith("the global"):
        fix = (
            "Seed once, before the first epoch. Remove any fixed seed from worker_init_fn and the "
            "dataset: torch gives each worker's global generators a new seed in every epoch."
        )
    if loader.stream:
        return f"{_UNLESS_IT_ORDERS} Otherwise: {fix[0].lower()}{fix[1:]}"
    return fix


_UNLESS_IT_ORDERS = (
    "If the stream's order or shares depend on this generator, leave it: readers that shuffle "
    "differently before they take their shares overlap. Draw the rest from a second generator."
)


def reseed_ranks(loader: Loader, path: str) -> str:
    """Return how to let ranks draw apart, while all that they must share stays alike."""
    alike = (
        "Keep the global seed alike on every rank, since random_split and the weights need that."
    )
    first = "" if loader.num_workers else "Use at least one worker. "
    if not path.startswith("the global"):
        fix = "Add the rank to its seed, unless it also splits or orders the data."
    elif loader.framework == "accelerate":
        fix = (
            "Call accelerate.utils.set_seed(seed, device_specific=True) once the data has been split "
            "and prepare() has returned; under Trainer, in a callback's on_train_begin. Any earlier, "
            "a random_split would differ between ranks."
        )
    elif loader.framework == "lightning":
        fix = f"{first}Call seed_everything(seed, workers=True). {alike}"
    else:
        fix = (
            f"{first}Give the loader generator=torch.Generator().manual_seed(seed + rank), from "
            f"which its workers take their seeds. {alike}"
        )
    return f"{_UNLESS_IT_ORDERS} Otherwise: {fix[0].lower()}{fix[1:]}" if loader.stream else fix


def before_more_workers(loader: Loader) -> str:
    """Return what must hold before `num_workers` is raised, or nothing."""
    conditions = []
    if loader.stream:
        conditions.append(
            "First see that the stream splits itself between workers, by get_worker_info(), or each "
            "will give every sample. If it splits by shards, it needs one for each worker of each rank."
        )
    if loader.handles and loader.num_workers < 2:
        conditions.append(
            f"Each worker would get {listed(loader.handles)} as it is in the rank. If that is an open "
            "file, a connection or a random generator, make it anew in worker_init_fn."
        )
    return " ".join(conditions)
