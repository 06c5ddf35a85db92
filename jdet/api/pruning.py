"""`jdet.prune`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from jdet.api.training import DataSource, run_training
from jdet.console import say
from jdet.data import DecodedSplit, load_dataset
from jdet.data.batches import Batches
from jdet.errors import require_free
from jdet.hosts import is_leader
from jdet.inference import Detector
from jdet.io import ModelSource, load
from jdet.models.variables import count_parameters, example_images, fingerprint
from jdet.nn import Execution, executing
from jdet.options import FineTuneOptions
from jdet.pruning import (
    PruningPlan,
    cut,
    fold_constants,
    plan_by_ratio,
    recalibrate,
    scale_importance,
)
from jdet.pruning.planning import require_ratio
from jdet.pruning.recalibration import CALIBRATION_IMAGES
from jdet.runtime import resolve_precision
from jdet.tracing import channel_graph
from jdet.training import Run

_NEGLIGIBLE_SCALE = 0.1


def prune(
    model: ModelSource,
    data: DataSource,
    *,
    ratio: float,
    out: str | os.PathLike[str],
    rank_bias: bool = False,
    **options: Any,
) -> Run:
    """Prune by the building paper's method, then fine-tune.

    Args:
        model: A model trained with `sparsity`, so that its weakest channels do little.
        ratio: The share of prunable channels to cut, smallest |γ| first.
        out: Gets the checkpoints `best` and `last`, `results.csv` and `plan.txt`.
        rank_bias: Rank channels by |γ| + |β|.
        **options: Fields of `FineTuneOptions`. With `epochs=0` the model is only cut.
    """
    settings = FineTuneOptions(**options)
    require_ratio(ratio)
    dataset = load_dataset(data)
    parent = load(model).for_classes(dataset.names).with_image_size(settings.image_size)
    settings = dataclasses.replace(settings, image_size=parent.image_size)

    def start(train_split: DecodedSplit) -> Detector:
        network, variables = parent.network, parent.variables
        graph = channel_graph(network, variables, example_images())
        plan = plan_by_ratio(
            graph, scale_importance(graph, variables, rank_bias), ratio, settings.residuals
        )
        if is_leader():
            _write_plan(plan, Path(out, "plan.txt"))
        variables = cut(plan, fold_constants(plan, network, variables, example_images()))
        _report(plan, parent, count_parameters(variables))
        batches = Batches(train_split, settings, settings.batch_size, settings.seed)
        images = batches.images_before(batches.steps_per_epoch, CALIBRATION_IMAGES)
        with executing(Execution(dtype=resolve_precision(settings.precision))):
            variables = recalibrate(network, variables, images)
        return dataclasses.replace(parent, variables=variables, int8_ranges=None)

    origin = {"weights": fingerprint(parent.variables), "ratio": ratio, "rank_bias": rank_bias}
    return run_training(start, origin, dataset, settings, Path(out))


def _write_plan(plan: PruningPlan, path: Path) -> None:
    heading = b"# jdet: channels before and after pruning\n"
    # A run that stopped in its first epoch leaves a plan, and nothing that is worth keeping.
    if not (path.exists() and path.read_bytes().startswith(heading)):
        require_free([path])
    path.write_bytes(heading + f"{plan}\n".encode())


def _report(plan: PruningPlan, parent: Detector, parameters: int) -> None:
    scales = scale_importance(plan.graph, parent.variables)[~plan.keep]
    before = count_parameters(parent.variables)
    say(
        f"Cut {len(scales):,} channels with |γ| up to {scales.max(initial=0):.3g}: "
        f"{before:,} parameters became {parameters:,} ({1 - parameters / before:.1%} fewer)."
    )
    if active := np.count_nonzero(scales > _NEGLIGIBLE_SCALE):
        say(
            f"{active:,} of them had |γ| above {_NEGLIGIBLE_SCALE}, so expect a loss of accuracy: "
            "train with more --sparsity first, or lower --ratio."
        )
