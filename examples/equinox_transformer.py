"""A small Equinox transformer that learns to reverse a sequence of digits."""

import equinox as eqx
import jax
import numpy as np

import jaxdescent as jd

LENGTH, SYMBOLS, WIDTH = 8, 10, 32


class Transformer(eqx.Module):
    embed: eqx.nn.Embedding
    places: jax.Array
    attend: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: tuple
    out: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 5)
        self.embed = eqx.nn.Embedding(SYMBOLS, WIDTH, key=keys[0])
        self.places = jax.random.normal(keys[1], (LENGTH, WIDTH))
        self.attend = eqx.nn.MultiheadAttention(2, WIDTH, key=keys[2])
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, jax.nn.gelu, key=keys[3])
        self.norms = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.out = eqx.nn.Linear(WIDTH, SYMBOLS, key=keys[4])

    def __call__(self, symbols):
        x = jax.vmap(self.embed)(symbols) + self.places
        normed = jax.vmap(self.norms[0])(x)
        x = x + self.attend(normed, normed, normed)
        x = x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))
        return jax.vmap(self.out)(x)


def sequences(count, seed):
    return np.random.default_rng(seed).integers(SYMBOLS, size=(count, LENGTH), dtype=np.int32)


def loss(model, batch):
    return jd.losses.softmax_cross_entropy(jax.vmap(model)(batch), batch[:, ::-1])


def accuracy(model, batch):
    return jd.losses.accuracy(jax.vmap(model)(batch), batch[:, ::-1])


def main():
    run = jd.fit(
        loss,
        Transformer(jax.random.key(0)),
        sequences(1024, seed=0),
        validation=sequences(256, seed=1),
        metrics={"accuracy": accuracy},
        optimizer=jd.adamw,
        learning_rate=1e-2,
        schedule="warmup_cosine",
        batch_size=32,
        epochs=8,
    )
    print(run)
    return run


if __name__ == "__main__":
    main()
