"""The errors that jdet raises, and the checks that options share."""

from collections.abc import Collection, Iterable
from pathlib import Path


class JdetError(Exception):
    """A fault in the user's files or options. The message is one line that names the cause."""


class Interrupted(KeyboardInterrupt):
    """Training stopped for Ctrl-C or SIGTERM. The message says what was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def require(condition: object, message: str) -> None:
    """Raise `JdetError(message)` unless the condition holds."""
    if not condition:
        raise JdetError(message)


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of the choices."""
    require(value in choices, f"unknown {option} {value!r}: choose from {', '.join(choices)}")


def require_free(paths: Iterable[Path]) -> None:
    """Refuse to go on if any of these outputs would replace something."""
    for path in paths:
        require(not path.exists(), f"{path} exists and was left alone: choose another --out")
