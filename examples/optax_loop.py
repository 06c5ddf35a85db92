"""The L1 transformation and the pruner on a classifier, in a plain optax loop.

python examples/optax_loop.py
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import jdet
from jdet.nn import ConvBlock
from jdet.pruning import cut, fold_constants, plan_by_ratio, scale_importance
from jdet.tracing import channel_graph


class Classifier(nn.Module):
    """Any module whose conv blocks are jdet's can be pruned."""

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        features = ConvBlock(32)(ConvBlock(32, 3, 2)(images, train), train)
        return nn.Dense(3)(features.mean((1, 2)))


def draw_batch(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, tinted red, green or blue."""
    labels = random.integers(3, size=count)
    images = random.normal(np.eye(3)[labels, None, None], 1, (count, 8, 8, 3))
    return images.astype(np.float32), labels


def main(steps: int = 400) -> float:
    """Returns the pruned model's accuracy."""
    module, random = Classifier(), np.random.default_rng(0)
    images, labels = draw_batch(random, 256)
    variables: Any = jax.jit(module.init)(jax.random.key(0), images)
    optimizer = optax.chain(jdet.add_l1_penalty(0.003), optax.adam(0.01))

    @jax.jit
    def step(variables: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            tree = {**variables, "params": params}
            logits, changed = module.apply(tree, images, True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

        gradients, changed = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradients, state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **changed}, state

    state = optimizer.init(variables["params"])
    for _ in range(steps):
        variables, state = step(variables, state, *draw_batch(random, 32))

    graph = channel_graph(module, variables, images)
    plan = plan_by_ratio(graph, scale_importance(graph, variables), ratio=0.6)
    slim = cut(plan, fold_constants(plan, module, variables, images))
    accuracy = float(np.mean(np.argmax(jax.jit(module.apply)(slim, images), 1) == labels))
    print(f"{plan}\nAccuracy with no fine-tuning: {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
