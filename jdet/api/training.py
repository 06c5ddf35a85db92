"""`jdet.train`."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optax

from jdet.api.starting import starting_config, starting_variables
from jdet.console import say
from jdet.data import Dataset, DecodedSplit, decode_split, load_dataset
from jdet.data.anchors import refit_anchors
from jdet.errors import require
from jdet.inference import Detector, note_crowded_images
from jdet.io import ModelSource, load
from jdet.models import ModelConfig
from jdet.models.variables import example_images, fingerprint
from jdet.options import TrainOptions
from jdet.pruning import prunable_mask
from jdet.tracing import channel_graph
from jdet.training import Run, add_l1_penalty
from jdet.training.loop import fit, is_finished
from jdet.training.optimizer import make_optimizer
from jdet.training.run import open_run

DataSource = str | os.PathLike[str] | Dataset

_SPARSE_ELIGIBLE_FROM = 0.9


def train(
    data: DataSource,
    *,
    out: str | os.PathLike[str],
    model: str | ModelConfig | None = None,
    weights: ModelSource | None = None,
    activation: str | None = None,
    keep_anchors: bool = False,
    **options: Any,
) -> Run:
    """Train a detector, or resume the run in `out` if it has the same settings.

    Args:
        data: A `data.yaml` or a dataset folder.
        out: Gets the checkpoints `best` and `last`, and `results.csv`.
        model: A preset. Default: the architecture of the weights, or yolov5s without any.
        weights: A checkpoint or a YOLOv5 `.pt` to start from.
        activation: Default: that of the weights, or silu.
        keep_anchors: Do not refit anchors that suit the data badly.
        **options: Fields of `TrainOptions`, such as `epochs`, `optimizer` and `sparsity`.
    """
    settings = TrainOptions(**options)
    require(settings.epochs > 0, "epochs must be at least 1")
    dataset, source = load_dataset(data), None if weights is None else load(weights)
    config = starting_config(model, source, activation, len(dataset.names))
    image_size = settings.image_size or (source.image_size if source else 640)

    def start(train_split: DecodedSplit) -> Detector:
        variables = starting_variables(config, dataset.names, source, settings.seed)
        # A head that was trained for this very task has learnt its anchors.
        is_continued = source and (source.names, source.image_size, source.config.anchors) == (
            dataset.names,
            image_size,
            config.anchors,
        )
        anchors = config.anchors
        if not keep_anchors and not is_continued:
            anchors = refit_anchors(anchors, train_split, settings.seed)
        return Detector(
            dataclasses.replace(config, anchors=anchors), variables, dataset.names, image_size
        )

    origin = {
        "model": dataclasses.asdict(config) | {"activation": None},
        "activation": config.activation,
        "keep_anchors": keep_anchors,
        "weights": source and fingerprint(source.variables),
    }
    return run_training(
        start, origin, dataset, dataclasses.replace(settings, image_size=image_size), Path(out)
    )


def run_training(
    start: Callable[[DecodedSplit], Detector],
    origin: dict[str, Any],
    dataset: Dataset,
    options: TrainOptions,
    out: Path,
) -> Run:
    """Check the data and the folder, then train the model that `start` makes from the train split.

    `origin` describes that model; a run resumes only with the same description.
    """
    assert options.image_size is not None
    splits = [dataset.split("train"), dataset.split("val")]
    data = {"classes": dataset.names, "data": [split.fingerprint() for split in splits]}
    # A run may go on with a smaller micro-batch, since it may have moved to a smaller device.
    settings = origin | data | dataclasses.asdict(options) | {"micro_batch": None}
    with open_run(out, settings) as (run, resumed):
        if resumed is not None and is_finished(run, options):
            say(f"{out} is already finished.")
            return run
        note_crowded_images(splits[1], "yolov5")
        train_split, val_split = (decode_split(split, options.image_size) for split in splits)
        if resumed is not None:
            say(f"Resuming {out} after epoch {len(run.history)}.")
        detector = start(train_split) if resumed is None else load(run.last)
        if options.epochs == 0:
            run.save(detector, [])
            return run
        optimizer = make_optimizer(options, _penalties(detector, options))
        # A sparse run scores best before the penalty has done its work, so only its end can win.
        eligible = math.ceil(_SPARSE_ELIGIBLE_FROM * options.epochs) if options.is_sparse else 1
        fit(run, resumed, detector, train_split, val_split, options, optimizer, eligible)
        return run


def _penalties(detector: Detector, options: TrainOptions) -> list[optax.GradientTransformation]:
    if not options.is_sparse:
        return []
    graph = channel_graph(detector.network, detector.variables, example_images())
    params = detector.variables["params"]
    return [
        add_l1_penalty(strength, prunable_mask(graph, params, name, options.residuals))
        for name, strength in (("scale", options.sparsity), ("bias", options.bias_sparsity))
        if strength
    ]
