"""Training batches as a pure function of the seed and the step."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdet.data.cache import DecodedSplit, decode_split
from jdet.data.plan import CROP_ZOOM, Plan, PlannedBoxes, draw_plan
from jdet.data.render import render
from jdet.loss import Targets
from jdet.options import Augmentation
from jdet.runtime import compile_tuned

BATCH_AXIS = "batch"

_HOST_POOL_BYTES = 2 << 30
_ORDER, _PLAN = 0, 1  # Keep the two random streams apart.
_CAPACITY_SAMPLES = 32


def batch_mesh(batch_size: int) -> Mesh:
    """A mesh of as many of this host's devices as share the batch evenly."""
    devices = jax.local_devices()
    count = max(n for n in range(1, len(devices) + 1) if batch_size % n == 0)
    return Mesh(np.array(devices[:count]), (BATCH_AXIS,))


def default_window(data: DecodedSplit, batch_size: int, views: int = 1) -> int:
    """How many images fit in an eighth of a device's memory, or in 2 GiB of a CPU's."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    fitting = (memory // 8 if memory else _HOST_POOL_BYTES) // (3 * views * data.image_size**2)
    if fitting >= len(data):
        return len(data)
    steps = math.ceil(len(data) / batch_size)
    windows = math.ceil(steps / max(fitting // batch_size, 1))
    return math.ceil(steps / windows) * batch_size  # Even windows, so that the last is not a stub.


class Batches:
    """Augmented images and their targets, split across a mesh.

    Every device holds the same *pool* of pixels: the whole set, or, if `window` is smaller, that
    many consecutive images of the shuffled epoch. An epoch's last batch is filled from its first.
    """

    def __init__(
        self,
        data: DecodedSplit,
        augmentation: Augmentation,
        batch_size: int,
        seed: int = 0,
        epochs: int = 1,
        window: int | None = None,
    ) -> None:
        self.data = dataclasses.replace(data, split=data.split.objects())
        self.augmentation, self.batch_size = augmentation, batch_size
        self.seed, self.epochs = seed, epochs
        self._views = [data]
        if augmentation.center_crop:
            self._views.append(decode_split(data.split, data.image_size, CROP_ZOOM))
        self.window = window or default_window(data, batch_size, len(self._views))
        self.steps_per_epoch = math.ceil(len(data) / batch_size)
        self.mesh = batch_mesh(batch_size)
        self._order: tuple[int, np.ndarray] | None = None
        divided = PartitionSpec(BATCH_AXIS)
        self._render = compile_tuned(
            jax.shard_map(
                render,
                mesh=self.mesh,
                in_specs=(PartitionSpec(), divided),
                out_specs=divided,
                check_vma=False,
            )
        )
        samples = np.linspace(0, self.steps_per_epoch - 1, _CAPACITY_SAMPLES).astype(int)
        fullest = max(self._device_counts(self.plan(step)[1]).max() for step in set(samples))
        self._capacity = _next_power_of_two(1.5 * fullest + 32)

    def plan(self, step: int) -> tuple[Plan, PlannedBoxes]:
        """What the batch of this step shows."""
        pool, slots = self._place(step)
        random = np.random.default_rng([self.seed, _PLAN, step])
        progress = step / (self.epochs * self.steps_per_epoch)
        return draw_plan(self.data, pool, slots, self.augmentation, random, progress)

    def iterate(self, steps: range) -> Iterator[tuple[Array, Targets]]:
        """The batches of consecutive steps. The next pool loads while the present one is in use."""
        changes = [step for step in steps if step == steps[0] or self._starts_window(step)]
        following = dict(zip(changes, [*changes[1:], None], strict=False))
        divided = NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))
        with ThreadPoolExecutor(1) as loader:
            loading = loader.submit(self._load, self._place(steps.start)[0])
            for step in steps:
                if step in following:
                    pixels = loading.result()
                    if (upcoming := following[step]) is not None:
                        loading = loader.submit(self._load, self._place(upcoming)[0])
                plan, boxes = self.plan(step)
                plan, targets = jax.device_put((plan, self._pad(boxes)), divided)
                yield self._render(pixels, plan), targets

    def images_before(self, step: int, count: int) -> Iterator[Array]:
        """The images of the batches that lead up to this step: at most about `count`."""
        steps = range(max(step - math.ceil(count / self.batch_size), 0), step)
        return (images for images, _ in self.iterate(steps))

    def _starts_window(self, step: int) -> bool:
        first = step % self.steps_per_epoch * self.batch_size
        return self.window < len(self.data) and first % self.window == 0

    def _place(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The images in the pool at this step, and the batch's slots in it."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            random = np.random.default_rng([self.seed, _ORDER, epoch])
            self._order = (epoch, random.permutation(len(self.data)))
        order, places = self._order[1], index * self.batch_size + np.arange(self.batch_size)
        if self.window >= len(order):
            return np.arange(len(order)), order.take(places, mode="wrap")
        start = places[0] - places[0] % self.window
        return order.take(start + np.arange(self.window), mode="wrap"), places - start

    def _load(self, pool: np.ndarray) -> Array:
        return self._whole_pool if self.window >= len(self.data) else self._upload(pool)

    @functools.cached_property
    def _whole_pool(self) -> Array:
        return self._upload(np.arange(len(self.data)))

    def _upload(self, pool: np.ndarray) -> Array:
        squares = [view.squares(pool) for view in self._views]
        pixels = np.concatenate(squares) if len(squares) > 1 else squares[0]
        return jax.device_put(pixels, NamedSharding(self.mesh, PartitionSpec()))

    def _device_counts(self, boxes: PlannedBoxes) -> np.ndarray:
        return np.bincount(
            boxes.image * self.mesh.size // self.batch_size, minlength=self.mesh.size
        )

    def _pad(self, boxes: PlannedBoxes) -> Targets:
        """One list for each device, end to end. An unusually full batch gets longer lists."""
        counts = self._device_counts(boxes)
        capacity = max(self._capacity, _next_power_of_two(counts.max()))
        valid = (np.arange(capacity) < counts[:, None]).ravel()

        def padded(values: np.ndarray) -> np.ndarray:
            result = np.zeros((len(valid), *values.shape[1:]), values.dtype)
            result[valid] = values
            return result

        local_image = boxes.image % (self.batch_size // self.mesh.size)
        return Targets(padded(local_image), padded(boxes.label), padded(boxes.xyxy), valid)


def _next_power_of_two(count: float) -> int:
    return 1 << math.ceil(math.log2(max(count, 1)))
