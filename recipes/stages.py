"""Measuring the models that a recipe makes, and printing them beside a paper's."""

import json
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jdet
from jdet.errors import require, require_free
from jdet.report.tables import print_table

_LATENCY_RUNS = 100


class Figures(NamedTuple):
    """One row of a recipe's table; None where a paper gives no value. Scores are fractions."""

    parameters: int | None = None
    megabytes: float | None = None
    gflops: float | None = None
    milliseconds: float | None = None
    precision: float | None = None
    recall: float | None = None
    map50: float | None = None
    map: float | None = None
    coco_map50: float | None = None
    coco_map: float | None = None


_COLUMNS = {
    "Parameters": ",", "MB": ".2f", "GFLOPs": ".2f", "ms": ".1f", "P": ".3f", "R": ".3f",
    "mAP50": ".3f", "mAP": ".3f", "coco mAP50": ".3f", "coco mAP": ".3f",
}  # fmt: skip


def claim_folder(out: Path, settings: Mapping[str, Any], first_result: Path) -> None:
    """Record the recipe's settings in `out`; refuse if it holds results of other settings."""
    record, text = out / "recipe-settings.json", json.dumps(settings, indent=1, default=str)
    if not record.exists():
        require_free([first_result, out / "results.json"])
    elif first_result.exists():
        require(
            record.read_text(encoding="utf-8") == text,
            f"{out} holds a run with other settings (see {record}): choose another --out",
        )
    out.mkdir(parents=True, exist_ok=True)
    record.write_text(text, encoding="utf-8")


def measure(checkpoint: Path, data: Any, split: str, precision: str) -> Figures:
    """A model's size, speed, and scores in both protocols."""
    detector = jdet.load(checkpoint)
    info = jdet.info(detector)
    ours, coco = (
        jdet.evaluate(detector, data, split=split, protocol=protocol, precision=precision)
        for protocol in ("yolov5", "coco")
    )
    image, times = np.full((detector.image_size, detector.image_size, 3), 114, np.uint8), []
    for _ in range(_LATENCY_RUNS):
        began = time.perf_counter()
        detector(image, precision=precision)
        times.append(time.perf_counter() - began)
    cost = (info.parameters, info.megabytes, info.gflops, 1000 * statistics.median(times))
    return Figures(*cost, ours.precision, ours.recall, ours.map50, ours.map, coco.map50, coco.map)


def print_figures(title: str, rows: list[tuple[str, Figures]]) -> None:
    """Print the rows, and what their columns mean."""

    def cells(figures: Figures) -> list[str]:
        pairs = zip(figures, _COLUMNS.values(), strict=True)
        return ["-" if value is None else format(value, style) for value, style in pairs]

    print_table(title, ("Stage", *_COLUMNS), ((name, *cells(figures)) for name, figures in rows))
    print("P, R, mAP50 and mAP follow the yolov5 protocol. MB is as float16, GFLOPs are at 640 px,")
    print("and ms is the median time from one image in memory to its boxes, on this machine.")
