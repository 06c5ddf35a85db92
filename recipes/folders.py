"""What a recipe opens before any work: its data, and the folder for its results."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jdet
from jdet.data.parsing import read_json
from jdet.errors import require, require_free
from jdet.files import write_whole
from jdet.hosts import is_leader


def unset_options(recipe: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of those of the recipe's options that are None."""
    return {name: value for name, value in defaults.items() if getattr(recipe, name) is None}


def open_data(data: Path) -> "jdet.data.Dataset":
    """The dataset with its splits read, so that a fault in one does not wait for the end."""
    dataset = jdet.data.load_dataset(data)
    for name in ("train", "val", reported_split(dataset)):
        dataset.split(name)
    return dataset


def reported_split(data: "jdet.data.Dataset") -> str:
    """The test split if it has labels; otherwise val."""
    has_test = "test" in data.readers and len(data.split("test", labelled=False).labels)
    return "test" if has_test else "val"


def claim_folder(out: Path, settings: Mapping[str, Any], runs: Iterable[str]) -> None:
    """Record the recipe's settings in `out`; refuse if any of these runs there had others."""
    record, text = out / "recipe-settings.json", json.dumps(settings, indent=1, default=str)
    results = [out / run / "last" for run in runs]
    if not is_leader():
        return
    if not record.exists():
        require_free([*results, out / "results.json", out / "report.html", *out.glob("figure-*")])
    elif any(out.glob("*/last")) or (out / "results.json").exists():
        require(
            record.read_text(encoding="utf-8") == text,
            f"{out} holds a run with other settings (see {record}): choose another --out",
        )
        return
    write_whole(record, text)


def last_results(out: Path) -> dict[str, Any]:
    """The folder's `results.json`; nothing if it has none."""
    file = out / "results.json"
    results = read_json(file) if file.exists() else {}
    require(isinstance(results, dict), f"{file} is not this recipe's: choose another --out")
    return results
