"""Time jdet beside the peer, and write the tables of docs/performance.md.

python -m benchmarks --data FOLDER [--peer PYTHON] [--only NAME ...]
"""

import argparse
import importlib.metadata
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks import commands, features, steps
from benchmarks.bench import Bench
from benchmarks.sides import add_peer_option, markdown
from benchmarks.workload import HAS_BFLOAT16

BENCHMARKS = {
    "epoch": commands.epoch,
    "train": commands.train,
    "eval": commands.evaluate,
    "predict": commands.predict,
    "blocks": steps.blocks,
    "avx2": steps.without_bfloat16,
    "scaling": features.scaling,
    "others": features.others,
}
PAGE = Path(__file__).parents[1] / "docs/performance.md"


def _machine() -> str:
    cores, version = len(os.sched_getaffinity(0)), importlib.metadata.version("jax")
    return f"On {cores} cores {'with' if HAS_BFLOAT16 else 'without'} bfloat16, and jax {version}."


def main() -> None:
    """Run each benchmark, and replace its table as soon as it ends."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/performance.md")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    add_peer_option(parser)
    options = parser.parse_args()
    for name in options.only:
        rows = []
        with tempfile.TemporaryDirectory() as scratch:
            for row in BENCHMARKS[name](
                Bench(options.data.absolute(), options.peer, Path(scratch))
            ):
                print(*row, file=sys.stderr, flush=True)
                rows.append(row)
        table = f"{markdown(rows)}\n\n{_machine()}\n"
        old_table = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
        page = re.sub(old_table, rf"\g<1>{table}\2", PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
