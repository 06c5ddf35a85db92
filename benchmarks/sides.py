"""Running one side of a comparison in a process of its own."""

import argparse
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Outcome(NamedTuple):
    """A finished process: its wall time, peak resident memory, and all that it printed."""

    seconds: float
    gigabytes: float
    output: str


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    """Add `--peer`, which is parsed into the words of a command."""
    parser.add_argument(
        "--peer", type=shlex.split, help="a command that runs Python with yolov5 7.0 installed"
    )


def run_side(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Outcome:
    """Run a command to its end. If it fails, show its output and stop."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            words, stdout=log, stderr=log, env={**os.environ, **(environment or {})}
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{output[-3000:]}\n{shlex.join(words)} failed")
    return Outcome(seconds, usage.ru_maxrss * 1024 / 1e9, output)
