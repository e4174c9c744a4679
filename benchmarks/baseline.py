"""What an expert writes by hand: `jit(vmap(scan(optax)))`. It never imports jaxdescent."""

import inspect

import jax
import jax.numpy as jnp
import optax


def trainer(loss, factory, batch_size, epochs):
    """`(rate, params, data, key, validation) -> (params, mean loss of each epoch, final loss)`.

    `key=None` keeps the rows in order. With validation, each epoch also gives its loss there.
    A loss that names `key` gets a fresh one each step.
    """
    is_noisy = "key" in inspect.signature(loss).parameters

    def train(rate, params, data, key, validation=None):
        optimizer = factory(rate)

        def step(carry, batch):
            params, state, noise = carry
            noise, *fresh = jax.random.split(noise) if is_noisy else [None]
            value, grads = jax.value_and_grad(loss)(params, *batch, *fresh)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state, noise), value

        def step_on_rows(carry, rows):
            return step(carry, (jax.tree.map(lambda x: x[rows], data),))

        def epoch(carry, key):
            if batch_size is None:
                carry, mean = step(carry, everything)
            else:
                carry, mean = epoch_of_batches(step_on_rows, carry, order_of(data, key), batch_size)
            return carry, mean if validation is None else (mean, loss(carry[0], validation))

        everything = () if data is None else (data,)
        keys = None if key is None or batch_size is None else jax.random.split(key, epochs)
        start = params, optimizer.init(params), jax.random.key(1) if is_noisy else None
        (params, _, noise), means = jax.lax.scan(epoch, start, keys, epochs)
        return params, means, loss(params, *everything, *[noise] * is_noisy)

    return train


def order_of(data, key):
    count = len(jax.tree.leaves(data)[0])
    return jnp.arange(count) if key is None else jax.random.permutation(key, count)


def epoch_of_batches(step, carry, order, batch_size):
    full = len(order) // batch_size * batch_size
    carry, values = jax.lax.scan(step, carry, order[:full].reshape(-1, batch_size))
    if full < len(order):
        carry, last = step(carry, order[full:])
        values = jnp.append(values, last)
    return carry, values.mean()


def nnx_trainer(loss, factory, batch_size, epochs, model):
    """The same for an NNX model, whose statistics and random streams must be carried."""
    from flax import nnx

    graph, start, start_rest = nnx.split(model, nnx.Param, ...)

    def loss_and_rest(params, rest, batch):
        model = nnx.merge(graph, params, rest, copy=True)
        return loss(model, batch), nnx.split(model, nnx.Param, ...)[2]

    def train(rate, _, data, key, validation=None):
        optimizer = factory(rate)

        def step(carry, rows):
            params, rest, state = carry
            batch = jax.tree.map(lambda x: x[rows], data)
            (value, rest), grads = jax.value_and_grad(loss_and_rest, has_aux=True)(
                params, rest, batch
            )
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), rest, state), value

        def epoch(carry, key):
            return epoch_of_batches(step, carry, order_of(data, key), batch_size)

        keys = None if key is None else jax.random.split(key, epochs)
        carry = start, start_rest, optimizer.init(start)
        (params, rest, _), means = jax.lax.scan(epoch, carry, keys, epochs)
        trained = nnx.merge(graph, params, rest, copy=True)
        trained.eval()
        return params, means, loss(trained, data)

    return train


def vectorized(train, rates=True, seeds=False):
    """Over an array of rates, an array of keys, or both. A `vmap` of one is left out."""
    if rates:
        train = jax.vmap(train, in_axes=(0, None, None, None, None))
    if seeds:
        train = jax.vmap(train, in_axes=(None, None, None, 0, None), out_axes=int(rates))
    return jax.jit(train)
