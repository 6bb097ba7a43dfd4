"""Turns an experiment into the command that a user would type to run its training script."""

import dataclasses
import json
import sys
from pathlib import Path

from labkit.experiment import Experiment
from labkit.measure import host
from labkit.measure.launch import limits
from labkit.measure.launch.supervise import Job
from labkit.measure.records.run import Purpose

NO_STEP = (
    "There was no training step, so wait_share is near 1 and the queues stay empty. Give sleep_s the "
    "seconds that your step takes."
)


def job_for(experiment: Experiment) -> Job:
    """Return the job that runs an experiment: its command, its environment and what is stored of it."""
    device = limits.device_for(experiment)
    settings = dataclasses.asdict(experiment)
    purpose = Purpose(
        mode="experiment", settings=dict(settings), dataset_digest=None, device_used=device
    )
    if file := limits.dataset_file(experiment):
        from labkit.measure.launch import sources  # Only a learner's own dataset needs it.

        purpose["dataset_digest"] = sources.digest([file])
        settings["dataset"] = f"{file}:{experiment.dataset.rpartition(':')[2]}"
    if experiment.has_own_loader:
        about = limits.about_packed(experiment)
        purpose["dataset_digest"] = about["digest"]
        purpose["notes"] = about["notes"]
        purpose["settings"]["dataset"] = Path(experiment.dataset).name
        if not experiment.sleep_s:
            purpose["notes"].append(NO_STEP)

    def prepare(scratch: Path) -> tuple[list[str], dict[str, str]]:
        variables = {
            **host.system.job_variables,
            "LABKIT_DEVICE": device,
            "TMPDIR": str(scratch),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch),
            "PYTHONSAFEPATH": "1",
            "CUDA_MODULE_LOADING": experiment.module_loading.upper(),
        }
        if device != "cuda" and not experiment.has_own_loader:
            variables["CUDA_VISIBLE_DEVICES"] = ""  # Even CPU training queries a visible GPU.
        launcher = []
        if experiment.launcher == "torchrun":
            # torchrun's usual TCP store listens on every interface. A file needs no port.
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            launcher = [
                *("-m", "torch.distributed.run", f"--nproc-per-node={experiment.ranks}"),
                *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
                f"--rdzv-endpoint={scratch / 'rendezvous'}",
            ]
        script = ["-m", "labkit.job.train", json.dumps(settings), str(scratch / "store")]
        return [sys.executable, *launcher, *script], variables

    return Job(
        prepare=prepare,
        purpose=purpose,
        timeout_s=experiment.timeout_s,
        readers=experiment.world_size + (1 if experiment.feed == "producer" else 0),
        warm=experiment.launcher == "warm",
    )
