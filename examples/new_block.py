"""Add a squeeze-and-excitation block to YOLOv5, train it, and prune it.

python examples/new_block.py DATA WEIGHTS OUT
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax

import jdet
from jdet.models import Backbone, Head, ModelConfig, Neck
from jdet.nn import Conv


class SqueezeExcite(nn.Module):
    """Gates each channel by the means of all. With jdet's `Conv`, it prunes with its input."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        means = x.astype("float32").mean((1, 2), keepdims=True)
        hidden = jax.nn.relu(Conv(16, bias_init=nn.initializers.zeros, name="squeeze")(means))
        zeros = nn.initializers.zeros  # So that it starts as the identity.
        gates = Conv(x.shape[-1], bias_init=zeros, kernel_init=zeros, name="excite")(hidden)
        return x * 2 * jax.nn.sigmoid(gates).astype(x.dtype)


class Attentive(nn.Module):
    """Parts that have YOLOv5's names take its weights."""

    config: ModelConfig

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> list[jax.Array]:
        features, top = (
            Backbone(self.config, name="backbone")(images, train),
            self.config.levels[-1],
        )
        features[top] = SqueezeExcite(name="attention")(features[top])
        features = Neck(self.config, name="neck")(features, train)
        return Head(self.config, name="head")(features)


def main(data: str, weights: str, out: str) -> jdet.Detector:
    """Returns the pruned model."""
    module = Attentive(jdet.load(weights).config)
    run = jdet.train(data, model=module, weights=weights, epochs=30, out=Path(out, "trained"))
    trained = jdet.load(run.best, model=module)
    run = jdet.prune(trained, data, keep_params=0.3, epochs=30, out=Path(out, "pruned"))
    pruned = jdet.load(run.best, model=module)
    scores = jdet.evaluate(pruned, data)
    print(f"{jdet.info(pruned).parameters:,} parameters, mAP50 {scores.map50:.3f}")
    return pruned


if __name__ == "__main__":
    jdet.configure()
    main(*sys.argv[1:])
