"""`jdet.cache`."""

from typing import Any

from jdet import storage


def cache(*, clear: bool = False) -> dict[str, Any]:
    """The cache's `folder`, its `limit`, and the `bytes` in each part; after emptying if asked."""
    if clear:
        for entry in list(storage.entries()):
            storage.remove(entry.path)
    held = {part: sum(entry.bytes for entry in storage.entries([part])) for part in storage.PARTS}
    return {
        "folder": str(storage.cache_folder()),
        "limit": int(storage.cache_limit()),
        "bytes": held,
    }
