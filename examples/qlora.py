"""Fine-tunes low-rank adapters on a model whose other weights are frozen in 4 bits (QLoRA).

    python examples/qlora.py

The model is stock Flax NNX, and its loss is optax's. It has random weights, and learns to count
in threes. Needs flax and optax.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_ltgemm as lt

VOCABULARY = 16384


class Model(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        options = {"dtype": jnp.bfloat16, "rngs": rngs}
        adapted = {"lora_rank": 8, "lora_dtype": jnp.bfloat16, **options}
        self.embed = nnx.Embed(VOCABULARY, width, **options)
        self.up = nnx.LoRALinear(width, 4 * width, **adapted)
        self.down = nnx.LoRALinear(4 * width, width, **adapted)
        self.head = nnx.Linear(width, VOCABULARY, **options)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        return self.head(x + self.down(nnx.gelu(self.up(x))))


def loss(model: Model, tokens: jax.Array) -> jax.Array:
    logits = model(tokens[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


# `convert` reads the 4 bits in place, and fuses the head with its loss.
gradient = nnx.value_and_grad(lt.convert(loss), argnums=nnx.DiffState(0, nnx.LoRAParam))


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    value, gradients = gradient(model, tokens)
    optimizer.update(model, gradients)
    return value


def main(width: int = 256, steps: int = 50, batch: int = 32) -> tuple[Model, list[float]]:
    starts = np.random.default_rng(0).integers(100, size=(steps, batch, 1))
    batches = (starts + 3 * np.arange(33)) % 100

    # The adapters, the embedding and the head stay as they are.
    model = lt.quantize_weights(loss, Model(width, nnx.Rngs(0)), batches[0], format="int4")
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.LoRAParam)
    losses = [float(step(model, optimizer, tokens)) for tokens in batches]
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return model, losses


if __name__ == "__main__":
    main()
