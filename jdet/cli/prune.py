"""`jdet prune`."""

import dataclasses
from pathlib import Path

from tyro.conf import Positional

import jdet
from jdet.cli.program import keywords
from jdet.cli.train import print_outcome
from jdet.options import FineTuneOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Subject:
    model: Positional[Path]
    """A checkpoint folder or a YOLOv5 .pt, trained with --sparsity."""
    data: Path
    """A data.yaml or a dataset folder."""
    ratio: float
    """The share of prunable channels to cut, smallest |γ| first."""
    out: Path
    """Gets best, last, results.csv and plan.txt."""
    rank_bias: bool = False
    """Rank channels by |γ| + |β|."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prune(FineTuneOptions, _Subject):
    """Cut a model's weakest channels, then fine-tune it."""

    def run(self) -> None:
        print_outcome(jdet.prune(**keywords(self)))
