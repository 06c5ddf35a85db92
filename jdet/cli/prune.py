"""`jdet prune`."""

import dataclasses
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import jdet
from jdet.cli.train import print_outcome
from jdet.options import FineTuneOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Subject:
    model: Positional[Path]
    """A checkpoint folder or a YOLOv5 .pt."""
    data: Path
    """A data.yaml, a dataset folder or tfds:NAME."""
    out: Path
    """Gets best, last, results.csv, plan.txt and report.html."""
    keep_params: float | None = None
    """A budget: the share of the parameters to keep, such as 0.3."""
    keep_flops: float | None = None
    """A budget: the share of the FLOPs to keep."""
    ratio: float | None = None
    """The paper's method, after --sparsity: the share of channels to cut, smallest |γ| first."""
    report: bool = True
    """Write report.html."""
    rank_bias: bool = False
    """With --ratio, rank channels by |γ| + |β|."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prune(FineTuneOptions, _Subject):
    """Cut a model to a budget or by a ratio, then fine-tune it."""

    def run(self, **stated: Any) -> None:
        print_outcome(jdet.prune(**stated))
