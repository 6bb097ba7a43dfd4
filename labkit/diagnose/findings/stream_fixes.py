"""The fixes for streams, each in the terms of the library and the framework that the job uses.

tests/test_stream_fixes.py applies them to real jobs.
"""

from labkit.measure.tables.rows import Loader

NOT_BY_RANK = "Do not split the stream by rank: Accelerate, and so Trainer, does that itself."


def _readers(loader: Loader) -> int:
    """Return among how many readers the shards are dealt out. Accelerate reads on one rank."""
    ranks = 1 if loader.framework == "accelerate" else loader.world_size
    return ranks * max(1, loader.num_workers)


def more_shards(loader: Loader) -> str:
    """Return how to give every reader a shard."""
    count = _readers(loader)
    fewer = "dataloader_num_workers" if loader.under_trainer else "num_workers"
    how = {
        "datasets": f"Call to_iterable_dataset(num_shards={count}), or store the data in {count} files "
        "and stream those. Each .shard() on the way divides that number.",
        "webdataset": "Write them with wds.ShardWriter and a smaller maxcount.",
    }.get(loader.library or "", "Or let each worker keep every num_workers-th sample of a shard.")
    return (
        f"Give each reader a shard, which takes {count} shards or a multiple of that. {how} Until then, "
        f"lower {fewer}, since more workers cannot help."
    )


def equal_steps(loader: Loader, one_has_none: bool) -> str:
    """Return how to give every rank equally many batches of a stream."""
    if one_has_none:
        return f"A stream is dealt out by shards, and this rank got none. {more_shards(loader)}"
    how = "Loop over itertools.islice(loader, steps)"
    if loader.framework == "lightning":
        how = "Give the Trainer limit_train_batches=steps"
    elif loader.library == "webdataset":
        how += ", or with resampled=True over WebLoader(...).with_epoch(steps)"
    return (
        "The ranks' shards differ in size or number, so end the epoch after a fixed count on every "
        f"rank. {how}, where steps is at most the batches of the rank that has fewest."
    )


def reshuffle(loader: Loader) -> str:
    """Return how to give a stream a new order in each epoch."""
    if loader.library == "webdataset":
        persist = "dataloader_persistent_workers" if loader.under_trainer else "persistent_workers"
        return (
            f"Set {persist}=True if you shuffle with wds.detshuffle, which counts the epochs inside each "
            "worker. Give wds.shuffle no fixed seed."
        )
    if loader.framework == "lightning":
        call = "Lightning does not tell a stream the epoch. In on_train_epoch_start, call "
        call += "dataset.set_epoch(self.current_epoch)."
    elif loader.framework == "accelerate":
        call = "Accelerate and Trainer call set_epoch for you, but only on the dataset that you give them."
    else:
        call = (
            "Call dataset.set_epoch(epoch) before each epoch, on the dataset that the loader has."
        )
    if loader.library == "datasets":
        return (
            f"{call} Call .shuffle on that outermost dataset: set_epoch does not reach one inside "
            "from_generator or a class of your own."
        )
    shared = ""
    if loader.persistent:
        shared = " Keep the epoch in a multiprocessing.Value, so that persistent workers see it."
    return (
        "Give the dataset a set_epoch method, and seed the shuffle in __iter__ with seed + epoch, alike "
        f"on every rank and worker. {call}{shared}"
    )


def shuffle_alike(loader: Loader) -> str:
    """Return how to keep a shuffle from spoiling the split that follows it."""
    if loader.library == "webdataset":
        return (
            "Before split_by_node and split_by_worker, shuffle only with wds.detshuffle and one seed for "
            "all ranks, and set persistent_workers=True. Put wds.shuffle after them."
        )
    return (
        "Shuffle the shards with the same seed on every rank and worker, such as seed + epoch, or only "
        "after each reader has taken its share."
    )


def split(loader: Loader, by_worker: bool, by_rank: bool) -> str:
    """Return how to split a stream between the readers that replay it."""
    by_library = _split_by_library(loader, by_worker, by_rank)
    if by_library:
        return by_library
    steps = []
    if by_rank and loader.framework != "accelerate":
        steps.append(
            "Pass rank and world_size to the dataset's __init__, since a spawned worker cannot ask "
            "for them. In __iter__, take the samples in groups of world_size, keep number `rank` of "
            "each, and drop a last group that is not full: every rank needs equally many."
        )
    if by_worker or (steps and loader.num_workers > 1):
        steps.append(
            "In __iter__, let each worker keep its own share, unless it does already: with info = "
            "torch.utils.data.get_worker_info(), every info.num_workers-th sample from number "
            "info.id on. Without workers, info is None."
        )
    if loader.framework == "accelerate":
        steps.append(NOT_BY_RANK)
    return " ".join([*steps, "Split before any shuffling."])


def _split_by_library(loader: Loader, by_worker: bool, by_rank: bool) -> str | None:
    """Return the library's own way to split a stream, if it has one."""
    by_rank = by_rank and loader.framework != "accelerate"
    equal = "Every rank then needs equally many batches, so keep the shards equal in size."
    if loader.library == "datasets" and by_rank and not by_worker:
        return (
            "Call datasets.distributed.split_dataset_by_node(dataset, rank, world_size), and give any "
            f"shuffle the same seed on every rank. {equal}"
        )
    if loader.library == "webdataset" and (by_rank or by_worker):
        steps = []
        if by_rank:
            steps.append(
                "Give WebDataset nodesplitter=wds.split_by_node. In a DataPipeline, put "
                f"wds.split_by_node after the list of shards. {equal}"
            )
        if by_worker:
            steps.append("In a DataPipeline, put wds.split_by_worker before the shards are opened.")
        return " ".join(
            [*steps, "With resampled shards, give each reader a seed of its own instead."]
        )
    return None
