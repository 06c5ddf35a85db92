"""The training step: forward, loss, gradients, update and EMA, in one compiled call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh

from jdet.data.placement import BATCH_AXIS, DIVIDED, WHOLE
from jdet.loss import Targets
from jdet.models.variables import Variables
from jdet.nn import Execution, executing
from jdet.runtime import compile_tuned
from jdet.training.optimizer import Optimizer
from jdet.training.schedule import Rates

Loss = Callable[[Any, Targets], tuple[Array, Array]]
"""From a network's outputs and their targets to the loss, and a vector of terms to report."""

_EMA_DECAY, _EMA_RAMP = 0.9999, 2000


class TrainState(NamedTuple):
    """All that changes during training."""

    variables: Variables
    average: Variables  # The EMA, which is what gets validated and saved as the model.
    optimizer: optax.OptState
    gradients: Any  # Summed since the last update.
    updates: Array
    steps: Array
    key: Array  # The raw data of the run's random key.


Step = Callable[[TrainState, Array, Targets, Rates], tuple[TrainState, Array]]


def initial_state(
    variables: Variables, optimizer: Optimizer, rates: Rates, seed: int
) -> TrainState:
    """The state before the first step, on the host. No leaves share memory, as donation needs."""
    params, count = variables["params"], jax.device_put(np.int32(0))

    @jax.jit
    def start(params: Any, seed: Array) -> Any:
        return optimizer(rates).init(params), jax.random.key_data(jax.random.key(seed, impl="rbg"))

    optimizer_state, key = start(*jax.device_put((params, seed)))
    zeros = jax.tree.map(np.zeros_like, params)
    state = TrainState(variables, variables, optimizer_state, zeros, count, count, key)
    return jax.tree.map(np.array, jax.device_get(state))


def make_step(
    network: nn.Module,
    loss: Loss,
    optimizer: Optimizer,
    mesh: Mesh,
    execution: Execution,
    passes: int = 1,
) -> Step:
    """Compile `step(state, images, targets, rates)`, which consumes the state and gives the next.

    Each device takes its share of the batch in `passes` parts. Every part is normalised by itself;
    running statistics are averaged over the parts, and gradients summed.
    """

    def differentiate(state: TrainState, index: Array, images: Array, targets: Targets) -> Any:
        part = (state.steps * mesh.size + lax.axis_index(BATCH_AXIS)) * passes + index
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="rbg"), part)

        def objective(params: Any) -> tuple[Array, Any]:
            variables = {**state.variables, "params": params}
            outputs, statistics = network.apply(
                variables, images, True, mutable="batch_stats", rngs={"rrelu": key}
            )
            total, terms = loss(outputs, targets)
            return total, (statistics, terms)

        with executing(execution):
            return jax.grad(objective, has_aux=True)(state.variables["params"])

    def in_passes(state: TrainState, images: Array, targets: Targets) -> Any:
        def add_pass(total: Any, part: Any) -> Any:
            gradients, reports = differentiate(state, *part)
            return optax.tree.add(total, gradients), reports

        parts = jax.tree.map(lambda a: a.reshape(passes, -1, *a.shape[1:]), (images, targets))
        zeros = optax.tree.zeros_like(state.gradients)
        gradients, reports = lax.scan(add_pass, zeros, (jnp.arange(passes), *parts))
        return gradients, jax.tree.map(lambda values: values.mean(0), reports)

    def step(
        state: TrainState, images: Array, targets: Targets, rates: Rates
    ) -> tuple[TrainState, Array]:
        if passes == 1:
            gradients, reports = differentiate(state, jnp.int32(0), images, targets)
        else:
            gradients, reports = in_passes(state, images, targets)
        if mesh.size > 1:
            gradients, reports = lax.psum(gradients, BATCH_AXIS), lax.pmean(reports, BATCH_AXIS)
        statistics, terms = reports
        state = state._replace(
            variables={**state.variables, **statistics},
            gradients=optax.tree.add(state.gradients, gradients),
            steps=state.steps + 1,
        )
        return lax.cond(
            rates.update, lambda s: _update(s, optimizer(rates)), lambda s: s, state
        ), terms

    on_mesh = jax.shard_map(
        step, mesh=mesh, in_specs=(WHOLE, DIVIDED, DIVIDED, WHOLE), out_specs=WHOLE, check_vma=False
    )
    return compile_tuned(on_mesh, donate_argnums=0)


def _update(state: TrainState, transformation: optax.GradientTransformation) -> TrainState:
    params = state.variables["params"]
    changes, optimizer_state = transformation.update(state.gradients, state.optimizer, params)
    variables = {**state.variables, "params": optax.apply_updates(params, changes)}
    decay = _EMA_DECAY * -jnp.expm1(-(state.updates + 1) / _EMA_RAMP)
    return state._replace(
        variables=variables,
        average=optax.incremental_update(variables, state.average, 1 - decay),
        optimizer=optimizer_state,
        gradients=optax.tree.zeros_like(state.gradients),
        updates=state.updates + 1,
    )
