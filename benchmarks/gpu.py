"""Parity and speed on a GPU, in one command that is stopped after ten minutes.

    python -m benchmarks.gpu --shared FOLDER [--peer PYTHON]

FOLDER needs only `reference/yolov5n-step.npz` and `data/weights/yolov5n.pt`. Nothing here imports
tyro or a COCO evaluator.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.sides import add_peer_option, markdown, run_side
from benchmarks.steps import compare

_LIMIT_SECONDS = 590
_PARITY = [
    "tests/test_reference.py",
    "tests/test_nn.py",
    "-k",
    "not coco128 and not own_checkpoint",
]
_EPOCHS = 4


def _time_epochs(model: str, size: int, batch: int, images: int) -> None:
    """Whole epochs on generated scenes, with planning, rendering and validation."""
    import jdet
    from jdet.data.scenes import write_street_scenes

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JDET_CACHE"] = scratch
        jdet.configure()
        data = write_street_scenes(Path(scratch, "scenes"), {"train": images, "val": batch})
        run = jdet.train(
            data,
            out=Path(scratch, "run"),
            model=model,
            image_size=size,
            batch_size=batch,
            epochs=_EPOCHS,
            report=False,
        )
    steady = statistics.median(epoch.seconds for epoch in run.history[1:])
    print(
        f"Whole epochs: {images / steady:,.0f} images/s; "
        f"the first took {run.history[0].seconds:.0f} s."
    )


def _give_up(*_: object) -> None:
    print("Stopped at the time limit.", flush=True)
    os.killpg(0, signal.SIGTERM)


def main() -> None:
    """Check parity, then time steps, inference and whole epochs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, required=True)
    parser.add_argument(
        "--rehearse", action="store_true", help="run at toy sizes, with or without a GPU"
    )
    add_peer_option(parser)
    options = parser.parse_args()
    if os.getpgrp() != os.getpid():
        os.setpgrp()  # So that giving up ends this command's processes and no others.
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_LIMIT_SECONDS)

    # Each part is a process of its own, because JAX keeps the GPU's memory until it exits.
    probe = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, jax.__version__)"
    device = run_side([sys.executable, "-c", probe]).output.splitlines()[-1]
    if not device.startswith("gpu") and not options.rehearse:
        raise SystemExit(f"JAX sees no GPU: {device}")
    print(device, flush=True)
    shared = {"JDET_SHARED": str(options.shared.absolute()), "JDET_REQUIRE_SHARED": "1"}
    parity = run_side([sys.executable, "-m", "pytest", "-q", "-o", "addopts=", *_PARITY], shared)
    print("Parity:", parity.output.splitlines()[-1], flush=True)
    model, size, batch, images = (
        ("yolov5n", 64, 4, 16) if options.rehearse else ("yolov5s", 640, 64, 3200)
    )
    print(markdown(compare(model, size, batch, [1, batch // 2], options.peer)), flush=True)
    _time_epochs(model, size, batch, images)


if __name__ == "__main__":
    main()
