"""How many images a device can take through the network at once."""

from pathlib import Path

import jax.numpy as jnp
import psutil

from jdet.data.placement import device_bytes
from jdet.errors import require
from jdet.inference import Detector
from jdet.models.variables import example_images
from jdet.tracing import count_features, trace

# A step's scratch memory is about three times its convolutions' outputs.
_SCRATCH_FOR_A_FEATURE = 3.5
_RENDERING_FOR_A_PIXEL = 150  # Bytes of scratch and of batches that wait their turn.
_USABLE = 0.7
_FEW_TO_NORMALISE = 4
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def fitting_images(detector: Detector, batch: int, side: int, dtype: str) -> int:
    """An estimate of how many of a device's `batch` of images one pass has memory for."""
    example = example_images()
    features = count_features(trace(detector.network, detector.variables, example))
    each = features * (side / example.shape[1]) ** 2 * jnp.dtype(dtype).itemsize
    free = _USABLE * (device_bytes() or _host_bytes()) - _RENDERING_FOR_A_PIXEL * batch * side**2
    return max(int(free / each / _SCRATCH_FOR_A_FEATURE), 1)


def count_passes(images: int, most: int) -> int:
    """The fewest equal parts of a device's images that are each of at most `most`."""
    passes = next(n for n in range(1, images + 1) if images % n == 0 and images // n <= most)
    require(
        images // passes >= min(images, most // 2, _FEW_TO_NORMALISE),
        f"a device takes {most} images at once, and its {images} divide only into parts of "
        f"{images // passes}: choose a rounder --batch-size",
    )
    return passes


def _host_bytes() -> float:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(psutil.virtual_memory().total, float("inf" if limit == "max" else limit))
