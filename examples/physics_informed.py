"""A physics-informed network for u'' = -pi^2 sin(pi x), u(0) = u(1) = 0, whose answer is sin(pi x).

There is no data: the loss names `key`, and draws fresh points from it at each step.
"""

import jax
import jax.numpy as jnp

import jaxdescent as jd


def start(key):
    w, b, v = jax.random.normal(key, (3, 16))
    return {"w": 2 * w, "b": b, "v": v / 4}


def u(params, x):
    return x * (1 - x) * (jnp.tanh(params["w"] * x + params["b"]) @ params["v"])


def residual(params, key):
    x = jax.random.uniform(key, (32,))
    curvature = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(params, x)
    return jnp.mean((curvature + jnp.pi**2 * jnp.sin(jnp.pi * x)) ** 2)


def main():
    rates = jnp.geomspace(1e-3, 1, 16)
    result = jd.sweep(residual, start, learning_rates=rates, schedule="cosine", steps=2000, seeds=2)
    x = jnp.linspace(0, 1, 101)
    error = jnp.abs(jax.vmap(u, (None, 0))(result.best.params, x) - jnp.sin(jnp.pi * x)).max()
    print(result, f"Largest error against sin(pi x): {error:.1e}", sep="\n")
    return error


if __name__ == "__main__":
    main()
