"""Several processes that train one model. With one process, all of this does nothing."""

import os
from typing import TypeVar

import jax
from jax.experimental import multihost_utils

from jdet.errors import JdetError

Values = TypeVar("Values")


def join_hosts() -> None:
    """Connect to the other processes if $JAX_COORDINATOR_ADDRESS is set.

    $JAX_NUM_PROCESSES and $JAX_PROCESS_ID are needed too, unless a scheduler such as Slurm says.
    """
    if not os.environ.get("JAX_COORDINATOR_ADDRESS") or jax.distributed.is_initialized():
        return
    stated = [os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID")]
    try:
        count, index = (None if value is None else int(value) for value in stated)
        jax.distributed.initialize(num_processes=count, process_id=index)
    except ValueError as error:
        raise JdetError(
            f"check JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID: {error}"
        ) from None


def is_leader() -> bool:
    """Whether this is the process that validates and writes files."""
    return jax.process_index() == 0


def from_leader(values: Values) -> Values:
    """The leader's numbers, in every process. Each waits here for the others."""
    if jax.process_count() == 1:
        return values
    return jax.tree.map(lambda value: value.item(), multihost_utils.broadcast_one_to_all(values))


def highest_of_all(number: int) -> int:
    """The highest of the processes' numbers, in every process. Each waits here for the others."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(number).max())


def wait_for_all() -> None:
    """Return when every process has come this far."""
    from_leader(0)
