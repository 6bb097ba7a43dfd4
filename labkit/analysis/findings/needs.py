"""The evidence that a finding may need. Each function says why a run lacks it, or returns None."""

from collections.abc import Callable

from labkit.analysis.findings.evidence import Evidence
from labkit.analysis.tables.rows import Context, Epoch, Loader, Process

Need = Callable[[Evidence], str | None]


def a_loader(evidence: Evidence) -> str | None:
    """Every finding needs this."""
    return None if evidence.all(Loader) else "no torch DataLoader was seen"


def workers(evidence: Evidence) -> str | None:
    found = any(loader.num_workers for loader in evidence.all(Loader))
    return None if found else "no loader has workers"


def all_of_several_ranks(evidence: Evidence) -> str | None:
    seen = len({loader.rank for loader in evidence.all(Loader)})
    world = max(loader.world_size for loader in evidence.all(Loader))
    if seen < world:
        return f"only {seen} of {world} ranks were seen; load every node's folder"
    return "there is only one rank" if world == 1 else None


def indices(evidence: Evidence) -> str | None:
    streams = all(loader.stream for loader in evidence.all(Loader))
    return "a stream has no indices" if streams else None


def a_whole_epoch(evidence: Evidence) -> str | None:
    found = any(epoch.complete for epoch in evidence.all(Epoch))
    return None if found else "no epoch ran to its end"


def two_whole_epochs(evidence: Evidence) -> str | None:
    found = any(epoch.complete and epoch.epoch for epoch in evidence.all(Epoch))
    return None if found else "it takes two whole epochs"


def private_memory(evidence: Evidence) -> str | None:
    found = any(one.sizes.private_anon_mib is not None for one in evidence.all(Process))
    return None if found else "this system does not report private memory"


def a_cuda_context(evidence: Evidence) -> str | None:
    return None if evidence.all(Context) else "no process has a CUDA context"
