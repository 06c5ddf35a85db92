"""What both sides of a benchmark share. It imports neither JAX nor PyTorch."""

import functools
import json
import statistics
import sys
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

CLASSES = 10
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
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
    step = training_step(model, size, job["batch"])
    results = {f"training step, batch {job['batch']}": time_in_turns([step])[0]}
    for batch in job["inference"]:
        results[f"inference, batch {batch}"] = time_in_turns([inference(model, size, batch)])[0]
    report(results)


def report(result: Any) -> None:
    """Hand a value to the process that started this one."""
    print("\nRESULT", json.dumps(result), flush=True)


def time_in_turns(
    calls: Sequence[Callable[[], Any]], warm_up: int = 3, least: int = 7
) -> list[float]:
    """The median seconds of each call, over at least so many rounds and two seconds."""
    rounds: list[list[float]] = []
    while len(rounds) < warm_up + least or np.sum(rounds[warm_up:]) < 2:
        rounds.append([timeit.timeit(call, number=1) for call in calls])
    return np.median(rounds[warm_up:], 0).tolist()


def time_each(call: Callable[[Any], Any], inputs: Sequence[Any]) -> float:
    """The mean, over the inputs, of the median seconds that a warm call takes."""
    return statistics.mean(time_in_turns([functools.partial(call, item) for item in inputs], 1, 3))
