"""What jdet does that is timed without the peer."""

from collections.abc import Iterator
from typing import Any

from benchmarks.bench import Bench
from benchmarks.commands import epoch_seconds
from benchmarks.sides import Row


def scaling(bench: Bench) -> Iterator[Row]:
    """The time for an image as the set grows, with small windows so that the data path shows."""
    for count in (700, 7000):
        data, out = bench.sample("visdrone640", train=count, val=16), bench.folder()
        words = [
            "--model",
            "yolov5n",
            "--crop",
            64,
            "--batch-size",
            64,
            "--epochs",
            2,
            "--no-report",
        ]
        outcome = bench.command("train", "--data", data, *words, "--out", out)
        note = f"{outcome.unmapped_gigabytes:.2f} GB outside mapped files"
        yield Row(
            f"Train on {count:,} images, for each",
            "jdet",
            epoch_seconds(out)[-1] / count,
            outcome.gigabytes,
            note,
        )
    seconds = bench.call("plan", data=bench.data / "visdrone640").result
    yield Row("Plan a batch of 64, for each", "jdet", seconds, note=f"{1 / seconds:,.0f} images/s")


def others(bench: Bench) -> Iterator[Row]:
    """The other commands: a whole second run, and a second call in one process."""
    data, weights, cache = bench.data, bench.weights, bench.folder()
    photograph = min((data / "visdrone").glob("*val/images/*.jpg"))
    detections = data.parent / "reference/visdrone-val-detections"
    calls: dict[str, tuple[str, list[Any], dict[str, Any]]] = {
        "Measure `yolov5s`": ("info", ["yolov5s"], {}),
        "Predict on a photograph": ("predict", [weights, photograph], {}),
        "The same, in tiles of 640": ("predict", [weights, photograph], {"tile": 640}),
        "Predict on 128 images": ("predict", [weights, data / "coco128"], {}),
        "Check 800 images": ("check", [data / "visdrone640"], {}),
        "Score 100 crowded images": (
            "score", [detections], {"data": data / "visdrone", "protocol": "visdrone"}
        ),
    }  # fmt: skip
    yield Row("`jdet --help`", "command", min(bench.command("--help").seconds for _ in range(3)))
    for work, (name, arguments, keywords) in calls.items():
        called = bench.call("twice", cache, name=name, arguments=arguments, keywords=keywords)
        flags = [word for key, value in keywords.items() for word in (f"--{key}", value)]
        outcome = bench.command(name, *arguments, *flags, cache=cache)
        yield Row(work, "command", outcome.seconds, outcome.gigabytes)
        yield Row(work, "call", called.result, called.gigabytes)
