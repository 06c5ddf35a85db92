"""What readers of annotation files share: reading text, and counting what they repaired."""

import collections
from pathlib import Path

from jdet.console import say
from jdet.errors import JdetError


def read_text(path: Path) -> str:
    """The file as UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise JdetError(f"{path} is not UTF-8 text: save it as UTF-8") from None


class Repairs:
    """Counts what was dropped or mended, to show each kind once with its first place."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = collections.defaultdict(list)

    def note(self, kind: str, place: object) -> None:
        """Record one case."""
        self._places[kind].append(str(place))

    def show(self) -> None:
        """Print a line for each kind."""
        for kind, places in self._places.items():
            say(f"{kind}: {len(places)} (first: {places[0]})")
