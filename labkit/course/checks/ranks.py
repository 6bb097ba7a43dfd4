"""Checks about ranks that wait for each other."""

from collections.abc import Iterator
from typing import Any

from labkit.course.checks import scripts
from labkit.course.checks.verdict import Criterion, exactly


def upload_aside(answer: Any) -> Iterator[Criterion]:
    first, second = scripts.try_out("uploading", answer, ranks=2)
    steps = first["steps"]
    yield exactly("Steps on each rank", [steps, second["steps"]], [6, 6], "Keep the training loop.")
    advice = (
        "Upload at every step, on rank 0 only, and wait for the last upload before `train` returns."
    )
    finished = [len(first["uploads"]), len(second["uploads"])]
    yield exactly("Uploads finished on each rank", finished, [6, 0], advice)
    held_up = sum(upload["held_up"] for upload in first["uploads"])
    advice = "The next step still waits for the upload. Hand it to a thread, and go on."
    yield exactly("Steps that waited for an upload", held_up, 0, advice)
    changed = sum(not upload["is_of_its_step"] for upload in first["uploads"])
    advice = "Training goes on while the thread uploads, and changes the weights. Hand over a copy."
    yield exactly("Uploads with the weights of another step", changed, 0, advice)


def accumulate(answer: Any) -> Iterator[Criterion]:
    for case in scripts.try_out("accumulating", answer, ranks=2)[0]:
        batches = f"{case['batches']} batches"
        advice = "Make one update for all the batches together."
        yield exactly(f"Updates for {batches}", case["updates"], 1, advice)
        advice = (
            "Only the last batch needs an all-reduce. For each of the others, put both the forward and "
            "the backward pass inside `with model.no_sync():`."
        )
        yield exactly(f"All-reduces for {batches}", case["all_reduces"], 1, advice)
        advice = (
            "Gradients add up, so divide each loss by the number of batches. The all-reduce must come "
            "with the last batch."
        )
        yield exactly("The weights equal those from one large batch", case["same"], True, advice)
