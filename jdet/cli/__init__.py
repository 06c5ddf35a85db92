"""The `jdet` command. Each subcommand is a dataclass of options whose `run` makes one API call."""

from collections.abc import Sequence
from typing import Annotated

from tyro.conf import subcommand

from jdet.cli.evaluate import Evaluate
from jdet.cli.info import Info
from jdet.cli.predict import Predict
from jdet.cli.preview import Preview
from jdet.cli.program import run_program
from jdet.cli.prune import Prune
from jdet.cli.score import Score
from jdet.cli.submit import Submit
from jdet.cli.train import Train

Command = (
    Train
    | Annotated[Evaluate, subcommand("eval")]
    | Score
    | Submit
    | Predict
    | Prune
    | Info
    | Preview
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line; by default the process's own."""
    run_program("jdet", Command, arguments, "Train, prune and run YOLOv5 object detectors in JAX.")
