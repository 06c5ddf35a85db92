"""A run's folder: `best`, `last` and `results.csv`, and the rule for resuming it."""

import csv
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jdet.errors import JdetError, require
from jdet.inference import Detector
from jdet.io.checkpoint import Progress, load_checkpoint, load_progress, locate, save


class Epoch(NamedTuple):
    """A row of `results.csv`. Scores are on the val split, in the yolov5 protocol."""

    epoch: int
    box_loss: float
    objectness_loss: float
    class_loss: float
    precision: float
    recall: float
    map50: float
    map: float
    fitness: float
    learning_rate: float
    seconds: float


@dataclasses.dataclass
class Run:
    """A training run, finished or not.

    Attributes:
        settings: Everything that decides the result. A run resumes only with the same ones.
        window: How many images were on the device at once, which decides mosaic partners.
    """

    folder: Path
    settings: dict[str, Any]
    history: list[Epoch] = dataclasses.field(default_factory=list)
    best_epoch: int = 0
    window: int | None = None

    @property
    def best(self) -> Path:
        """The checkpoint that scored best on the val split."""
        return self.folder / "best"

    @property
    def last(self) -> Path:
        """The checkpoint of the latest epoch, with the state to resume from."""
        return self.folder / "last"

    def save(self, detector: Detector, state: list[np.ndarray]) -> None:
        """Write the files for the latest epoch of the history."""
        record = {
            "settings": self.settings,
            "history": [epoch._asdict() for epoch in self.history],
            "best_epoch": self.best_epoch,
            "window": self.window,
        }
        save(detector, self.last, Progress(record, state))
        self._save_derived(detector)

    def _save_derived(self, latest: Detector) -> None:
        if self.best_epoch == len(self.history):
            save(latest, self.best)
        with (self.folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
            rows = ([f"{value:.6g}" for value in epoch] for epoch in self.history)
            csv.writer(file).writerows([Epoch._fields, *rows])


def open_run(folder: Path, settings: dict[str, Any]) -> tuple[Run, list[np.ndarray] | None]:
    """A new run; or the one in the folder, with its state's leaves, if its settings are these."""
    run = Run(folder, json.loads(json.dumps(settings)))
    require(not folder.exists() or folder.is_dir(), f"{folder} is a file, not a folder")
    last = locate(run.last)
    progress = load_progress(last) if last else None
    if last is None or progress is None:
        taken = [name for name in ("best", "last", "results.csv") if (folder / name).exists()]
        require(
            not taken,
            f"{folder} already holds {', '.join(taken)} of another run: choose another --out",
        )
        return run, None
    record = progress.record
    try:
        changed = [
            key for key, value in record["settings"].items() if run.settings.get(key) != value
        ]
        run.history = [Epoch(**epoch) for epoch in record["history"]]
        run.best_epoch, run.window = record["best_epoch"], record["window"]
    except (AttributeError, KeyError, TypeError):
        raise JdetError(f"the checkpoint {last} is damaged: its run cannot be read") from None
    differences = ", ".join(
        _difference(key, record["settings"][key], run.settings.get(key)) for key in changed
    )
    require(
        not changed,
        f"{folder} holds a run with other settings ({differences}): choose another --out",
    )
    run._save_derived(load_checkpoint(last))  # The run may have been stopped right after `last`.
    return run, progress.leaves


def _difference(key: str, old: Any, new: Any) -> str:
    name = key.replace("_", " ")
    return f"{name} was {old}, not {new}" if len(f"{old}{new}") < 40 else f"other {name}"
