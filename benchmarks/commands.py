"""Training, evaluation and prediction, beside the peer."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.sides import Outcome, Row

_ROUNDS = 3
_SUMMARY_ROW = r"\ball\s.*?([\d.e-]+) +([\d.e-]+)\s*\n"
_BEST_LINE = r"mAP50 ([\d.]+), mAP ([\d.]+) \("


def _scored(work: str, side: str, outcome: Outcome, pattern: str = _SUMMARY_ROW) -> Row:
    note = "mAP50 {}, mAP {}".format(*re.findall(pattern, outcome.output)[-1])
    return Row(work, side, outcome.seconds, outcome.gigabytes, note)


def epoch_seconds(run: Path) -> list[float]:
    """How long each epoch of a run took."""
    with (run / "results.csv").open() as file:
        return [float(row["seconds"]) for row in csv.DictReader(file)]


def _in_turns(one_round: Callable[[Bench], Iterator[Row]]) -> Callable[[Bench], Iterator[Row]]:
    """Repeat a benchmark, and give each row's median time and its highest memory."""

    def repeated(bench: Bench) -> Iterator[Row]:
        for rows in zip(*[list(one_round(bench)) for _ in range(_ROUNDS)], strict=True):
            median = sorted(rows, key=lambda row: row.seconds)[_ROUNDS // 2]
            yield median._replace(gigabytes=max(row.gigabytes or 0 for row in rows))

    return repeated


@_in_turns
def epoch(bench: Bench) -> Iterator[Row]:
    """A second epoch, with its validation and saving, at the default batch of 16."""
    work, out = "`yolov5s` at 640 px, 96 + 16 images", bench.folder()
    data = bench.sample("visdrone640", train=96, val=16)
    outcome = bench.command("train", "--data", data, "--epochs", 2, "--no-report", "--out", out)
    first, second = epoch_seconds(out)
    yield Row(work, "jdet", second, outcome.gigabytes, f"first epoch, compiling: {first:.0f} s")
    for mode in bench.modes("stock", "tuned"):
        options: Any = {"weights": "", "cfg": "yolov5s.yaml", "epochs": 3, "noplots": True}
        options |= {"cache": "ram" if mode == "tuned" else None, "project": bench.folder()}
        outcome = bench.peer_job("epoch", mode, data=data, **options)
        yield Row(work, f"{mode} peer", outcome.result, outcome.gigabytes)


def train(bench: Bench) -> Iterator[Row]:
    """The whole command, cold."""
    work, data = "`yolov5n.pt` on landmarks", bench.sample("landmarks", train=None, val=None)
    words = ["--data", data, "--weights", bench.weights, "--image-size", 320, "--epochs", 30]
    words.append("--no-report")  # The peer draws no plots either.
    yield _scored(work, "jdet", bench.command("train", *words, "--out", bench.folder()), _BEST_LINE)
    for mode in bench.modes("stock"):
        options: Any = {"imgsz": 320, "epochs": 30, "cache": "ram", "noplots": True}
        options |= {"data": data, "weights": bench.weights, "project": bench.folder()}
        yield _scored(work, f"{mode} peer", bench.peer_job("train", mode, **options))


def evaluate(bench: Bench) -> Iterator[Row]:
    """The whole command, cold."""
    work, data, cache = (
        "`yolov5n.pt` on 512 images",
        bench.sample("coco128", val=512),
        bench.folder(),
    )
    words = ["eval", bench.weights, "--data", data, "--protocol", "yolov5"]
    yield _scored(work, "jdet", bench.command(*words, cache=cache))
    yield _scored(work, "jdet, caches filled", bench.command(*words, cache=cache))
    yield _scored(work, "jdet, int8", bench.command(*words, "--int8"))
    for mode in bench.modes("stock", "tuned"):
        options: Any = {"data": data, "weights": bench.weights, "project": bench.folder()}
        yield _scored(work, f"{mode} peer", bench.peer_job("val", mode, half=False, **options))


@_in_turns
def predict(bench: Bench) -> Iterator[Row]:
    """One image at a time, warm, from its file to its boxes."""
    images = sorted((bench.data / "coco50").rglob("*.jpg"))[:24]
    models = {"`yolov5n.pt`": bench.weights}
    for mode in bench.modes("stock"):
        models["`yolov5s`, untrained"] = path = bench.folder() / "yolov5s.pt"
        bench.peer_job("build", mode, path=path)
    for work, weights in models.items():
        for side, calibration in (("jdet", None), ("jdet, int8", bench.data / "coco128")):
            outcome = bench.call("predict", weights=weights, images=images, calibration=calibration)
            yield Row(work, side, outcome.result, outcome.gigabytes)
        for mode in bench.modes("stock", "tuned", "onnx"):
            outcome = bench.peer_job(
                "predict", mode, weights=weights, images=images, scratch=bench.scratch
            )
            yield Row(work, f"{mode} peer", outcome.result, outcome.gigabytes)
