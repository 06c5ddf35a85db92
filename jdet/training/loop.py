"""The training loop: steps, then validation and saving, for each epoch."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jdet.console import progress_bar, say
from jdet.data import DecodedSplit
from jdet.data.batches import Batches
from jdet.errors import require
from jdet.inference import Detector, evaluate_split
from jdet.loss import Gains, Targets, detection_loss
from jdet.nn import Execution, executing
from jdet.options import TrainOptions
from jdet.pruning.recalibration import CALIBRATION_IMAGES, recalibrate
from jdet.runtime import resolve_precision
from jdet.training.optimizer import Optimizer
from jdet.training.run import Epoch, Run
from jdet.training.schedule import Schedule
from jdet.training.step import Step, TrainState, initial_state, make_step

_STEPS_AHEAD = 4


def fit(
    run: Run,
    resumed: list[np.ndarray] | None,
    start: Detector,
    train: DecodedSplit,
    val: DecodedSplit,
    options: TrainOptions,
    optimizer: Optimizer,
    first_eligible_epoch: int = 1,
) -> None:
    """Train until the last epoch or an early stop, saving the run after each epoch.

    Args:
        resumed: The leaves of the state after the run's latest epoch, if it has one.
        first_eligible_epoch: Earlier epochs are `best` only until the next one ends.
    """
    batches = Batches(train, options, options.batch_size, options.seed, options.epochs, run.window)
    run.window, per_epoch = batches.window, batches.steps_per_epoch
    schedule = Schedule(options, per_epoch)
    gains = Gains(options.box_gain, options.objectness_gain, options.class_gain)
    loss = functools.partial(
        detection_loss, config=start.config, gains=gains.scaled(start.config, train.image_size)
    )
    execution = Execution(dtype=resolve_precision(options.precision))
    step = make_step(start.network, loss, optimizer, batches.mesh, execution)
    state = initial_state(start.variables, optimizer, schedule(0), options.seed)
    if resumed is not None:
        state = jax.tree.unflatten(jax.tree.structure(state), resumed)
    state = jax.device_put(state, NamedSharding(batches.mesh, PartitionSpec()))
    device = batches.mesh.devices.flat[0].device_kind
    say(
        f"Training on {batches.mesh.size} × {device} in {execution.dtype}, "
        f"{per_epoch} steps an epoch."
    )

    if batches.mesh.size < (available := jax.local_device_count()):
        say(f"A batch size that is a multiple of {available} would use all {available} devices.")

    stream = batches.iterate(range(len(run.history) * per_epoch, options.epochs * per_epoch))
    while not is_finished(run, options):
        began, epoch = time.perf_counter(), len(run.history) + 1
        steps = range((epoch - 1) * per_epoch, epoch * per_epoch)
        title = f"Epoch {epoch}/{options.epochs}"
        state, terms = _run_steps(step, state, stream, schedule, steps, title)
        snapshot = jax.tree.map(
            np.array, jax.device_get(state)
        )  # Copies: the next step reuses them.
        require(
            math.isfinite(sum(terms))
            and all(np.isfinite(a).all() for a in jax.tree.leaves(snapshot.average)),
            f"training diverged in epoch {epoch}, which was not saved: try a lower learning rate",
        )
        variables = snapshot.average
        if options.is_sparse if options.recalibrate is None else options.recalibrate:
            # Running statistics lag the weights, and with small γ the lag swamps the signal.
            with executing(execution):
                images = batches.images_before(steps.stop, CALIBRATION_IMAGES)
                variables = recalibrate(start.network, variables, images)
        detector = dataclasses.replace(start, variables=variables)
        scores = evaluate_split(detector, val, "yolov5", options.precision)
        figures = (scores.precision, scores.recall, scores.map50, scores.map, scores.fitness)
        rate, seconds = float(schedule(steps[-1]).weights), time.perf_counter() - began
        run.history.append(Epoch(epoch, *terms, *figures, rate, seconds))
        if (
            epoch <= first_eligible_epoch
            or scores.fitness >= run.history[run.best_epoch - 1].fitness
        ):
            run.best_epoch = epoch
        run.save(detector, jax.tree.leaves(snapshot))
        say(
            f"{title}  box {terms[0]:.4f}  obj {terms[1]:.4f}  cls {terms[2]:.4f}  "
            f"mAP50 {scores.map50:.3f}  mAP {scores.map:.3f}  {seconds:.1f} s"
        )
    if len(run.history) < options.epochs:
        say(f"Stopped early: no better model in {options.patience} epochs.")


def is_finished(run: Run, options: TrainOptions) -> bool:
    """Whether the run has had all its epochs, or has run out of patience."""
    done = len(run.history)
    return done >= options.epochs or 0 < options.patience <= done - run.best_epoch


def _run_steps(
    step: Step,
    state: TrainState,
    stream: Iterator[tuple[Array, Targets]],
    schedule: Schedule,
    steps: range,
    title: str,
) -> tuple[TrainState, tuple[float, float, float]]:
    """Returns the new state and the mean of each loss term."""
    terms = []
    with progress_bar() as bar:
        batches = bar.track(itertools.islice(stream, len(steps)), len(steps), description=title)
        for index, (images, targets) in enumerate(batches, steps.start):
            state, batch_terms = step(state, images, targets, schedule(index))
            terms.append(batch_terms)
            # The device stays busy, yet rendered batches cannot pile up in its memory.
            jax.block_until_ready(terms[-_STEPS_AHEAD - 1 : -_STEPS_AHEAD])
    return state, tuple(np.mean(jax.device_get(terms), 0).tolist())
