"""`jdet cache`."""

import dataclasses
from typing import Any

import jdet
from jdet.cli.program import print_json
from jdet.report.tables import print_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cache:
    """Show or clear the cache of decoded images, indexes and compiled programs."""

    clear: bool = False
    """Delete all of it."""
    json: bool = False
    """Print JSON."""

    def run(self, **stated: Any) -> None:
        cache = jdet.cache(**stated)
        if self.json:
            return print_json(cache)
        sizes = cache["bytes"] | {"total": sum(cache["bytes"].values()), "limit": cache["limit"]}
        rows = ((part, f"{size / 1e6:,.1f}") for part, size in sizes.items())
        print_table(cache["folder"], ("Part", "MB"), rows)
