"""The columns of each table, after `run_id`. Columns may be added, never removed or renamed."""

from typing import Any

from labkit.experiment import SETTINGS

WHOLE, REAL, FLAG, TEXT = "Int64", "float64", "boolean", "object"


def _columns(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


_KINDS: dict[Any, str] = {int: WHOLE, float: REAL, bool: FLAG}
_PROCESS = {"pid": WHOLE, "host": TEXT, "role": TEXT, "rank": WHOLE, "worker": WHOLE}
_EPOCH = {"pid": WHOLE, "host": TEXT, "role": TEXT, **_columns(WHOLE, "rank loader epoch")}
MEMORY = ("rss_mib", "pss_mib", "uss_mib", "private_anon_mib")
PHASES = (
    "pickle_s",
    "interpreter_s",
    "import_s",
    "unpickle_s",
    "init_s",
    "idle_s",
    "first_fetch_s",
)
MEASURES = {
    **_columns(REAL, "iter_s first_batch_s later_first_batch_s shutdown_s"),
    "pickle_bytes": WHOLE,
    **dict.fromkeys((f"worker_{name}" for name in MEMORY), REAL),
    **_columns(REAL, "rank_rss_mib rank_uss_mib total_rss_mib total_pss_mib"),
    **_columns(REAL, "samples_per_s steps_per_s step_s data_wait_s"),
    "cuda_processes": WHOLE,
    "gpu_mib": REAL,
}

COLUMNS: dict[str, dict[str, str]] = {
    "summary": {
        "status": TEXT,
        **{name: _KINDS.get(setting.type, TEXT) for name, setting in SETTINGS.items()},
        **_columns(WHOLE, "repeat jobs_at_once"),
        **_columns(TEXT, "start_method_used default_start_method device_used"),
        **MEASURES,
        **_columns(REAL, "wall_s other_load_cores"),
        "exit_code": WHOLE,
        **_columns(FLAG, "busy recorded"),
        **_columns(TEXT, "command source host machine notes missing error"),
    },
    "startup": {
        **_EPOCH,
        "start_method": TEXT,
        **_columns(REAL, "iter_s first_batch_s shutdown_s"),
        **_columns(WHOLE, "workers_started pickle_bytes"),
        **dict.fromkeys(PHASES, REAL),
    },
    "workers": {
        **_PROCESS,
        **_columns(WHOLE, "loader epoch pickle_bytes"),
        "start_method": TEXT,
        **dict.fromkeys(("began_s", *PHASES), REAL),
    },
    "epochs": {
        **_EPOCH,
        **_columns(WHOLE, "batches samples order"),
        **_columns(REAL, "seconds data_wait_s loss weights"),
        **_columns(FLAG, "complete ended training"),
    },
    "samples": _columns(WHOLE, "rank loader epoch worker position sample_id stride"),
    "processes": {
        **_PROCESS,
        **_columns(WHOLE, "loader epoch parent_pid"),
        **dict.fromkeys((*MEMORY, "heap_pss_mib", "gpu_mib"), REAL),
        "in_total": FLAG,
        **_columns(TEXT, "measured cuda_where cuda_cause"),
        "cuda_failed": FLAG,
        "cuda_outcome": TEXT,
    },
    "memory": {
        **_PROCESS,
        **dict.fromkeys(("time_s", *MEMORY, "gpu_mib"), REAL),
        "epoch_end": WHOLE,
    },
    "components": {**_PROCESS, "kind": TEXT, "name": TEXT, "rss_mib": REAL, "pss_mib": REAL},
    "stages": {
        **_PROCESS,
        "stage": TEXT,
        **_columns(REAL, "time_s rss_mib added_mib anonymous_mib"),
    },
    "gpus": {
        **_PROCESS,
        "device": WHOLE,
        **_columns(REAL, "gpu_mib tensor_mib context_mib"),
        **_columns(FLAG, "stand_in stray"),
        **_columns(TEXT, "cuda_where cuda_cause"),
    },
    "findings": _columns(TEXT, "code severity message where fix lesson"),
    # The tables below hold the evidence that findings are drawn from.
    "loaders": {
        **_EPOCH,
        **_columns(WHOLE, "world_size num_workers batch_size length threads cores"),
        **_columns(WHOLE, "replicas split_length expected_batches"),
        **_columns(FLAG, "stream persistent shuffles draws chooses drops_last"),
        **_columns(FLAG, "own_ids reads_rank ddp joins"),
        **_columns(TEXT, "where dataset samplers method_origin digest subset_of gpu_tensors"),
    },
    "holders": {
        **_EPOCH,
        **_columns(TEXT, "path type digest"),
        **_columns(REAL, "object_mib buffer_mib"),
        "items": WHOLE,
        "pickled": FLAG,
    },
    "readers": {
        **_EPOCH,
        "worker": WHOLE,
        **_columns(TEXT, "first_indices prints generators files"),
        **_columns(FLAG, "reseeds reorders locks"),
    },
    "errors": {
        **_PROCESS,
        **_columns(TEXT, "during cause where text limit fix path culprit defined"),
    },
}
