"""The training loop: steps, then validation and saving, for each epoch."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jdet.console import progress_bar, say
from jdet.data import DecodedSplit
from jdet.data.batches import Batches
from jdet.data.placement import WHOLE, batch_mesh, place
from jdet.data.plan import output_size
from jdet.errors import require
from jdet.hosts import from_leader, is_leader
from jdet.inference import Detector, evaluate_split
from jdet.loss import Gains, Targets, detection_loss
from jdet.models.variables import Variables
from jdet.nn import Execution, executing
from jdet.options import TrainOptions
from jdet.pruning.recalibration import CALIBRATION_IMAGES, recalibrate
from jdet.runtime import resolve_precision
from jdet.training.memory import count_passes, fitting_images
from jdet.training.optimizer import Optimizer
from jdet.training.run import Epoch, Run
from jdet.training.schedule import Rates, Schedule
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
    execution = Execution(dtype=resolve_precision(options.precision))
    batches = _batches(run, start, train, options, execution)
    per_epoch, mesh = batches.steps_per_epoch, batches.mesh
    schedule = Schedule(options, per_epoch)
    gains = Gains(options.box_gain, options.objectness_gain, options.class_gain)
    loss = functools.partial(
        detection_loss, config=start.config, gains=gains.scaled(start.config, train.image_size)
    )
    step = make_step(start.network, loss, optimizer, mesh, execution, batches.passes)
    state = initial_state(start.variables, optimizer, schedule(0), options.seed)
    if resumed is not None:
        state = jax.tree.unflatten(jax.tree.structure(state), resumed)
    state = place(state, mesh, WHOLE)

    stream = batches.iterate(range(len(run.history) * per_epoch, options.epochs * per_epoch))
    with run.saving_in_background() as save, contextlib.closing(stream):
        while not is_finished(run, options):
            began, epoch = time.perf_counter(), len(run.history) + 1
            steps = range((epoch - 1) * per_epoch, epoch * per_epoch)
            title = f"Epoch {epoch}/{options.epochs}"
            rates = (place(schedule(index), mesh, WHOLE) for index in steps)
            state, terms = _run_steps(
                step, state, zip(rates, stream, strict=False), per_epoch, title
            )
            # Copies, since the next step reuses the state's memory.
            snapshot = jax.tree.map(np.array, jax.device_get(state))
            _require_finite(terms, snapshot.average, epoch)
            variables = snapshot.average
            if options.is_sparse if options.recalibrate is None else options.recalibrate:
                # Running statistics lag the weights, and with small γ the lag swamps the signal.
                with executing(execution):
                    images = batches.images_before(steps.stop, CALIBRATION_IMAGES)
                    variables = recalibrate(start.network, variables, images)
            detector = dataclasses.replace(start, variables=variables)
            figures = _validate(detector, val, options.precision)
            rate, seconds = float(schedule(steps[-1]).weights), time.perf_counter() - began
            run.history.append(row := Epoch(epoch, *terms, *figures, rate, seconds))
            if (
                epoch <= first_eligible_epoch
                or row.fitness >= run.history[run.best_epoch - 1].fitness
            ):
                run.best_epoch = epoch
            save(detector, jax.tree.leaves(snapshot))
            say(
                f"{title}  box {terms[0]:.4f}  obj {terms[1]:.4f}  cls {terms[2]:.4f}  "
                f"mAP50 {row.map50:.3f}  mAP {row.map:.3f}  {seconds:.1f} s"
            )
    if len(run.history) < options.epochs:
        say(f"Stopped early: no better model in {options.patience} epochs.")


def _batches(
    run: Run, start: Detector, train: DecodedSplit, options: TrainOptions, execution: Execution
) -> Batches:
    """Fit the batches to the devices, record that in the run, and say what was chosen."""
    mesh = batch_mesh(options.batch_size)
    share = options.batch_size // mesh.size
    if options.micro_batch:
        run.micro_batch = options.micro_batch
    else:
        side = output_size(train, options)
        fitting = from_leader(fitting_images(start, share, side, execution.dtype))
        run.micro_batch = min(fitting, run.micro_batch or fitting)
    passes = count_passes(share, run.micro_batch)
    batches = Batches(
        train, options, options.batch_size, options.seed, options.epochs, run.window, passes
    )
    run.window = batches.window
    say(
        f"Training on {mesh.size} × {mesh.devices.flat[0].device_kind} in {execution.dtype}, "
        f"{batches.steps_per_epoch} steps an epoch"
        + (f", each in {passes} passes of {share // passes} images." if passes > 1 else ".")
    )
    if mesh.size < (available := jax.device_count()):
        say(f"A batch size that is a multiple of {available} would use all {available} devices.")
    return batches


def _require_finite(terms: tuple[float, ...], variables: Variables, epoch: int) -> None:
    require(
        all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((terms, variables))),
        f"training diverged in epoch {epoch}, which was not saved: try a lower learning rate",
    )


def _validate(
    detector: Detector, val: DecodedSplit, precision: str
) -> tuple[float, float, float, float, float]:
    """The scores of an `Epoch`. Every process gets the leader's, so that all stop together."""
    figures = (0.0, 0.0, 0.0, 0.0, 0.0)
    if is_leader():
        scores = evaluate_split(detector, val, "yolov5", precision)
        figures = (scores.precision, scores.recall, scores.map50, scores.map, scores.fitness)
    return from_leader(figures)


def is_finished(run: Run, options: TrainOptions) -> bool:
    """Whether the run has had all its epochs, or has run out of patience."""
    done = len(run.history)
    return done >= options.epochs or 0 < options.patience <= done - run.best_epoch


def _run_steps(
    step: Step,
    state: TrainState,
    inputs: Iterator[tuple[Rates, tuple[Array, Targets]]],
    count: int,
    title: str,
) -> tuple[TrainState, tuple[float, float, float]]:
    """Returns the new state and the mean of each loss term."""
    terms = []
    with progress_bar() as bar:
        for rates, (images, targets) in bar.track(inputs, count, description=title):
            state, batch_terms = step(state, images, targets, rates)
            terms.append(batch_terms)
            # The device stays busy, yet rendered batches cannot pile up in its memory.
            jax.block_until_ready(terms[-_STEPS_AHEAD - 1 : -_STEPS_AHEAD])
    return state, tuple(np.mean(jax.device_get(terms), 0).tolist())
