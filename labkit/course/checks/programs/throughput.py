"""Calls a learner's `job_throughput` on each rank: `throughput.py FILE RESULT`, under torchrun."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist


def main(file: str, result: str) -> None:
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    function = importlib.import_module(Path(file).stem).job_throughput
    rank = dist.get_rank()
    given = [(1000 + 200 * rank, 4.0 + rank), (640 - 64 * rank, 2.5 - rank)]
    calls = [[samples, seconds, float(function(samples, seconds))] for samples, seconds in given]
    Path(f"{result}-{rank}").write_text(json.dumps(calls))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.barrier()
    os._exit(0)  # A thread of gloo's that is still tidying up can abort Python's usual exit.
