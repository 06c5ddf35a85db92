"""Whole commands, cold, beside the stock peer: training, then evaluation of the starting weights.

python -m benchmarks.commands --data D --weights yolov5n.pt [--eval-data D2] [--peer PYTHON]
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.sides import Outcome, add_peer_option, run_side
from jdet.report.tables import print_table

_JDET = [sys.executable, "-m", "jdet"]
_SUMMARY_ROW = r"\ball\s.*?([\d.e-]+) +([\d.e-]+)\s*\n"
_BEST_LINE = r"mAP50 ([\d.]+), mAP ([\d.]+) \("


def _copy_for_peer(data: Path, scratch: Path) -> Path:
    """The peer writes beside the labels, and wants an absolute `path`."""
    copy = Path(tempfile.mkdtemp(dir=scratch), "data")
    shutil.copytree(data, copy, copy_function=shutil.copyfile)
    description = yaml.safe_load((copy / "data.yaml").read_text(encoding="utf-8"))
    (copy / "data.yaml").write_text(yaml.safe_dump(description | {"path": str(copy)}))
    return copy / "data.yaml"


def _row(work: str, outcome: Outcome, pattern: str) -> tuple[str, ...]:
    map50, mean_ap = re.findall(pattern, outcome.output)[-1]
    row = (work, f"{outcome.seconds:.1f}", f"{outcome.gigabytes:.2f}", map50, mean_ap)
    print(*row, file=sys.stderr)
    return row


def _rows(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, ...]]:
    weights, size = options.weights.absolute(), options.image_size
    run = ["--weights", weights, "--epochs", options.epochs, "--batch-size", options.batch_size]
    if options.data:
        ours = [
            *_JDET,
            "train",
            *run,
            "--data",
            options.data,
            "--image-size",
            size,
            "--out",
            scratch / "run",
        ]
        yield _row(
            "train: jdet", run_side(ours, {"JDET_CACHE": str(scratch / "train-cache")}), _BEST_LINE
        )
    if options.data and options.peer:
        data = _copy_for_peer(options.data, scratch)
        theirs = [
            "-m",
            "yolov5.train",
            *run,
            "--data",
            data,
            "--img",
            size,
            "--cache",
            "ram",
            "--noplots",
        ]
        yield _row(
            "train: peer", run_side([*options.peer, *theirs, "--project", scratch]), _SUMMARY_ROW
        )
    if options.eval_data:
        ours = [*_JDET, "eval", weights, "--data", options.eval_data, "--protocol", "yolov5"]
        for state in ("cold", "again"):
            outcome = run_side(ours, {"JDET_CACHE": str(scratch / "eval-cache")})
            yield _row(f"eval: jdet, {state}", outcome, _SUMMARY_ROW)
    if options.eval_data and options.peer:
        theirs = [
            "-m",
            "yolov5.val",
            "--weights",
            weights,
            "--data",
            _copy_for_peer(options.eval_data, scratch),
        ]
        yield _row(
            "eval: peer", run_side([*options.peer, *theirs, "--project", scratch]), _SUMMARY_ROW
        )


def main() -> None:
    """Run the comparison and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="a folder with a data.yaml, to train on")
    parser.add_argument(
        "--eval-data", type=Path, help="one with the weights' classes, to score at 640 px"
    )
    parser.add_argument("--image-size", type=int, default=320)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=16)
    add_peer_option(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(_rows(options, Path(scratch)))
    print_table(
        "Whole commands; yolov5 protocol", ("Command", "Seconds", "Peak GB", "mAP50", "mAP"), rows
    )


if __name__ == "__main__":
    main()
