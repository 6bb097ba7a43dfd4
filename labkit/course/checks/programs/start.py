"""Calls a program's `main` on a learner's module: `start.py PROGRAM FILE FOLDER RANKS [ARGUMENT]`.

Each rank writes what `main` returns to FOLDER, as JSON. A spawned worker imports this file again, so
torch is imported only where there are ranks.
"""

import importlib
import json
import os
import sys
from pathlib import Path


def try_out(program: str, file: str, arguments: list[str]) -> str:
    """Return the program's result, as JSON."""
    main = importlib.import_module(f"labkit.course.checks.programs.{program}").main
    sys.path[0] = os.path.dirname(os.path.abspath(file))
    learners = importlib.import_module(Path(file).stem)
    return json.dumps(main(learners, *arguments), default=repr)


if __name__ == "__main__":
    program, file, folder, ranks, *arguments = sys.argv[1:]
    if ranks == "0":
        Path(folder, "result").write_text(try_out(program, file, arguments))
    else:
        import torch.distributed as dist

        dist.init_process_group("gloo")
        Path(folder, f"result-{dist.get_rank()}").write_text(try_out(program, file, arguments))
        dist.barrier()
        os._exit(0)  # A thread of gloo's that is still tidying up can abort Python's usual exit.
