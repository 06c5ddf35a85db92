"""The `jdet` command. Each subcommand is a dataclass of options whose `run` makes one API call."""

import sys
from collections.abc import Sequence
from typing import Annotated

from tyro.conf import subcommand

from jdet.cli.cache import Cache
from jdet.cli.check import Check
from jdet.cli.evaluate import Evaluate
from jdet.cli.export import Export
from jdet.cli.info import Info
from jdet.cli.predict import Predict
from jdet.cli.preview import Preview
from jdet.cli.program import run_program, stated_options
from jdet.cli.prune import Prune
from jdet.cli.score import Score
from jdet.cli.submit import Submit
from jdet.cli.tfds import Tfds
from jdet.cli.train import Train

Command = (
    Train
    | Annotated[Evaluate, subcommand("eval")]
    | Score
    | Submit
    | Predict
    | Prune
    | Export
    | Info
    | Check
    | Preview
    | Tfds
    | Cache
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line; by default the process's own."""
    words = sys.argv[1:] if arguments is None else arguments
    description = "Train, prune and run YOLOv5 object detectors in JAX."
    run_program("jdet", Command, words, description, lambda c: c.run(**stated_options(c, words)))
