"""What both sides of `benchmarks.steps` share. It imports neither JAX nor PyTorch."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

CLASSES = 10
_BOXES_IN_IMAGE = 16


def labelled_batch(batch: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Random NHWC images in 0..1, and rows of image, class, and centre and size as fractions."""
    random, count = np.random.default_rng(0), batch * _BOXES_IN_IMAGE
    rows = np.column_stack(
        [
            np.arange(count) // _BOXES_IN_IMAGE,
            random.integers(CLASSES, size=count),
            random.uniform(0.2, 0.8, (count, 2)),
            random.uniform(0.02, 0.4, (count, 2)),
        ]
    )
    return random.random((batch, size, size, 3), np.float32), rows.astype(np.float32)


def run_job(
    training_step: Callable[[str, int, int], Callable[[], Any]],
    inference: Callable[[str, int, int], Callable[[], Any]],
) -> None:
    """Time the job in the first argument. Each factory gives a call that waits for the device."""
    job = json.loads(sys.argv[1])
    model, size = job["model"], job["size"]
    results = {
        f"training step, batch {job['batch']}": _time(training_step(model, size, job["batch"]))
    }
    for batch in job["inference"]:
        results[f"inference, batch {batch}"] = _time(inference(model, size, batch))
    print("RESULT", json.dumps(results))


def _time(call: Callable[[], Any]) -> dict[str, float]:
    times: list[float] = []
    while len(times) < 9 or sum(times[3:]) < 2:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return {"first": times[0], "steady": statistics.median(times[3:])}
