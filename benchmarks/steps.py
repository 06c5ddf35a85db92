"""The steady state beside the stock and the tuned peer: a training step, and inference.

    python -m benchmarks.steps [--model yolov5s] [--image-size 640] [--batch-size 8] [--peer PYTHON]

Both sides run a fresh network of 10 classes on a batch that is already on the device. A step is
forward, loss, backward, SGD and EMA. Inference is the network and the decoding of its boxes.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.sides import add_peer_option, run_side
from jdet.report.tables import print_table

# What `jdet.configure` sets, so that the tuned peer has the same allocator.
_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
}


def compare(
    model: str,
    image_size: int,
    batch_size: int,
    inference_batches: list[int],
    peer: list[str] | None,
) -> None:
    """Time each side in turn and print the table."""
    job = json.dumps(
        {"model": model, "size": image_size, "batch": batch_size, "inference": inference_batches}
    )
    sides = {"jdet": run_side([sys.executable, "-m", "benchmarks.jdet_steps", job])}
    if peer:
        script = [
            *peer,
            "-c",
            "import runpy; runpy.run_module('benchmarks.peer_steps', run_name='__main__')",
            job,
        ]
        environment = {"PYTHONPATH": str(Path(__file__).parents[1])}
        sides["stock peer"] = run_side([*script, "stock"], environment)
        sides["tuned peer"] = run_side([*script, "tuned"], environment | _ALLOCATOR)
    results = [
        json.loads(outcome.output.rpartition("RESULT ")[2].splitlines()[0])
        for outcome in sides.values()
    ]
    rows = [
        (
            work,
            *(f"{side[work]['steady'] * 1000:.1f} ({side[work]['first']:.1f})" for side in results),
        )
        for work in results[0]
    ]
    rows.append(("peak host GB", *(f"{outcome.gigabytes:.2f}" for outcome in sides.values())))
    title = (
        f"{model} at {image_size} px: median ms (seconds of the first call, with any compilation)"
    )
    print_table(title, ("Work", *sides), rows)


def main() -> None:
    """Compare with the options of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="yolov5s", choices=[f"yolov5{size}" for size in "nsmlx"])
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--batch-size", type=int, default=8)
    add_peer_option(parser)
    options = parser.parse_args()
    compare(options.model, options.image_size, options.batch_size, [1], options.peer)


if __name__ == "__main__":
    main()
