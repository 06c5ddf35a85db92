"""A bare training step and bare inference, on a batch that is already on the device.

Both sides run a fresh network of 10 classes. A step is forward, loss, backward, SGD and EMA.
Inference is the network and the decoding of its boxes.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.bench import Bench
from benchmarks.sides import Row, run_peer, run_side

_AVX2 = {
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def compare(
    model: str,
    image_size: int,
    batch_size: int,
    inference_batches: list[int],
    peer: list[str] | None,
    modes: Sequence[str] = ("stock", "tuned"),
    environment: Mapping[str, str] | None = None,
) -> list[Row]:
    """Time each side in turn."""
    job = json.dumps(
        {"model": model, "size": image_size, "batch": batch_size, "inference": inference_batches}
    )
    sides = {"jdet": run_side([sys.executable, "-m", "benchmarks.jdet_steps", job], environment)}
    if peer:
        for mode in modes:
            sides[f"{mode} peer"] = run_peer(peer, "peer_steps", mode, job, environment=environment)
    return [
        Row(f"`{model}` {work}", side, outcome.result[work], outcome.gigabytes)
        for work in sides["jdet"].result
        for side, outcome in sides.items()
    ]


def without_bfloat16(bench: Bench) -> Iterator[Row]:
    """Default settings with both sides held to AVX2."""
    yield from compare("yolov5s", 640, 4, [1], bench.peer, ["stock"], _AVX2)


def blocks(bench: Bench) -> Iterator[Row]:
    """What Mish, and CBAM with involution, add to a step. The three steps take turns."""
    seconds = run_side([sys.executable, "-m", "benchmarks.jdet_steps"]).result
    yield from (Row("`yolov5s` training step, batch 4", *pair) for pair in seconds.items())
