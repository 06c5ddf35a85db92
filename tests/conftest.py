import os
from pathlib import Path

import jax
import pytest

import jdet
from jdet.data.scenes import write_street_scenes
from tests.helpers import TINY, TINY_TRAINING

# No implicit broadcasting, and no TF32 on a GPU; in processes that the tests start, too.
for name, value in {
    "jax_numpy_rank_promotion": "raise",
    "jax_default_matmul_precision": "highest",
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = value


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["JDET_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    jdet.configure()


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference results, which is not part of the repository."""
    folder = Path(os.environ.get("JDET_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "reference").is_dir():
        (pytest.fail if os.environ.get("JDET_REQUIRE_SHARED") else pytest.skip)(
            f"needs the reference data in {folder}"
        )
    return folder


@pytest.fixture(scope="session")
def pretrained(shared):
    return jdet.load(shared / "data/weights/yolov5n.pt")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_street_scenes(tmp_path_factory.mktemp("scenes"), {"train": 30, "val": 8}, size=80)


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """A finished run of a tiny network. Tests must not change its folder."""
    return jdet.train(scenes, out=tmp_path_factory.mktemp("run"), model=TINY, **TINY_TRAINING)
