"""What the commands and recipes share: parsing, and turning bad input into one line."""

import contextlib
import dataclasses
import io
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import tyro

import jdet
from jdet.console import say
from jdet.errors import JdetError


def run_program(
    name: str, options: Any, arguments: Sequence[str] | None, description: str | None = None
) -> None:
    """Parse the arguments into the `options` dataclass, and call its `run`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = _parse(name, options, arguments, description)
        jdet.configure()
        command.run()
    except JdetError as error:
        _fail(str(error), 1)
    except BrokenPipeError:
        sys.exit(141)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _fail("out of memory: try a lower --batch-size or --image-size, or a smaller model", 1)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def keywords(command: Any) -> dict[str, Any]:
    """A command's options as the keywords of its Python call."""
    return {key: value for key, value in dataclasses.asdict(command).items() if key != "json"}


def print_json(value: Any) -> None:
    """Write one JSON value to standard output."""
    print(json.dumps(value, indent=2))


def _parse(
    name: str, options: Any, arguments: Sequence[str] | None, description: str | None
) -> Any:
    complaint = io.StringIO()
    config = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(
                options, prog=name, args=arguments, description=description, config=config
            )
    except SystemExit as stop:
        if not stop.code:
            raise
    # tyro draws its complaint in a box of many lines.
    _fail(" ".join(re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", complaint.getvalue()).split()), 2)


def _fail(message: str, status: int) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)
