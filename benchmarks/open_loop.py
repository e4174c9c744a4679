"""What aux, `step`, projections, callbacks and loaders cost: `python -m benchmarks.open_loop`."""

import argparse
import itertools
import json
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdescent as jd
from benchmarks import timing
from benchmarks import workloads as w
from benchmarks.scale import in_a_new_process, peak_gigabytes

MODELS = {"logistic 40": (40, 2), "MLP 24-32-4": (24, 32, 4), "MLP 120-96-8": (120, 96, 8)}
SMALL = ["logistic 40", "MLP 24-32-4"]
RATES, BATCH = np.geomspace(1e-4, 1e-2, 32, dtype=np.float32), 32


def problem(name, rows):
    sizes = MODELS[name]
    return w.classifier(w.class_data(rows, sizes[0], sizes[-1]), *sizes)


def sweeping(*task, rates=RATES, optimizer=optax.adam, **options):
    call = {"learning_rates": rates, "optimizer": optimizer, "progress": False}
    return lambda: jd.sweep(*task, **call | options).loss


def steps_for(seconds, call_of):
    """So many steps take about that long."""
    steps = 512
    while (took := timing.alternate([call_of(steps)], 3)[0]) < 0.25:
        steps *= 4
    steps = int(steps * seconds / took)  # a longer job may go to the other engine, so time it again
    return int(steps * seconds / timing.alternate([call_of(steps)], 3)[0])


def clipped(params):
    return jax.tree.map(lambda x: jnp.clip(x, -3, 3), params)


def clipping_adam(rate):
    def inside(updates, params):
        return optax.tree.sub(clipped(optax.apply_updates(params, updates)), params)

    return optax.chain(optax.adam(rate), optax.stateless(inside))


def pieces():
    """Each beside a plain call that does the same arithmetic without it."""
    for name in MODELS:
        loss, params, data = problem(name, 2048)

        def with_aux(params, batch):
            logits = w.forward(params, batch[0], jax.nn.relu)
            right = jnp.mean(logits.argmax(axis=-1) == batch[1])
            return w.cross_entropy(logits, batch[1]).mean(), {"accuracy": right}

        def folded(params, batch):
            value, aux = with_aux(params, batch)
            return value + 1e-6 * aux["accuracy"]

        def annealed(params, batch, step, loss=loss):
            return loss(params, batch) * jnp.minimum(1, (step + 1) / 100)

        def weighted(params, batch, loss=loss):
            return loss(params, batch) * jnp.minimum(1, (batch[1][0] + 99) / 100)

        def call(function, steps, params=params, data=data, **options):
            return sweeping(function, params, data, steps=steps, batch_size=BATCH, **options)

        steps = steps_for(1, lambda steps, loss=loss: call(loss, steps))
        pairs = {
            "has_aux": (call(with_aux, steps, has_aux=True), call(folded, steps)),
            "step": (call(annealed, steps), call(weighted, steps)),
            "projection": (
                call(loss, steps, projection=clipped),
                call(loss, steps, optimizer=clipping_adam),
            ),
        }
        for piece, calls in pairs.items():
            timing.alternate(calls, 1)
            ours, plain = timing.alternate(calls, 7)
            yield timing.target(f"{name}, {piece}: added time", ours / plain - 1, 0.05, most=True)


def callbacks():
    """One each epoch, on a job of 2 s with validation."""
    for name, rates in itertools.product(MODELS, (RATES[:1], RATES)):

        def call(steps, epochs=1, name=name, rates=rates, **options):
            loss, params, data = problem(name, min(steps, 2**15) * BATCH)
            options |= {"batch_size": BATCH, "validation": jax.tree.map(lambda x: x[:256], data)}
            options |= {"steps": steps * epochs, "eval_every": steps, "progress": False}
            if len(rates) == 1:
                return lambda: jd.fit(loss, params, data, learning_rate=rates[0], **options).loss
            return sweeping(loss, params, data, rates=rates, **options)

        total = steps_for(2, lambda steps: call(steps // 16, 16))
        for epochs in (25, 100):
            seen = []
            logging = call(
                total // epochs, epochs, callback=lambda r, s=seen: s.append(r.validation_loss)
            )
            calls = logging, call(total // epochs, epochs)
            timing.alternate(calls, 1)
            ours, plain = timing.alternate(calls, 3)
            assert len(seen) == 4 * epochs
            what = f"{name}, {len(rates)} rates, {epochs} callbacks in {plain:.1f} s: added time"
            yield timing.target(what, ours / plain - 1, 0.1, most=True)


def batches(data, steps):
    starts = itertools.cycle(range(0, len(data[0]), BATCH))
    return (
        (data[0][n : n + BATCH], data[1][n : n + BATCH]) for n in itertools.islice(starts, steps)
    )


def python_loop(loss, params, data, steps):
    def one(rate, params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = optax.adam(rate).update(grads, state)
        return optax.apply_updates(params, updates), state, value

    step, rates = jax.jit(jax.vmap(one, (0, 0, 0, None)), donate_argnums=(1, 2)), jnp.asarray(RATES)
    start = jax.jit(jax.vmap(lambda rate: (params, optax.adam(rate).init(params))))

    def run():
        own, state = start(rates)
        for batch in batches(data, steps):
            own, state, value = step(rates, own, state, batch)
        return value

    return run


def iterators(steps=20_000):
    ratios = []
    for name, rows in itertools.product(SMALL, (2048, 2000)):  # the second has short batches
        loss, params, data = problem(name, rows)

        def ours(task=(loss, params), data=data, **options):
            return sweeping(*task, batches(data, steps), steps=steps, **options)()

        calls = python_loop(loss, params, data, steps), ours
        np.testing.assert_allclose(calls[0]()[0], ours(history_length=steps)[0], rtol=0.02)
        cold, warm = timing.alternate(calls, 1, cold=True), timing.alternate(calls, 4)
        ratios.append(warm[0] / warm[1])
        print(f"{name}, {rows} rows: {ratios[-1]:.1f}x warm, {cold[0] / cold[1]:.1f}x cold")
    print(f"geometric mean: {statistics.geometric_mean(ratios):.1f}x")
    yield timing.target("an iterator against a Python loop, least", min(ratios), 3)


def peak_of_a_stream(steps):
    loss, params, data = problem("MLP 120-96-8", 2048)
    fresh = (jax.tree.map(np.copy, batch) for batch in batches(data, steps))
    assert jd.fit(loss, params, fresh, steps=steps).status == "finished"
    return peak_gigabytes()


def memory():
    short, long = (in_a_new_process(peak_of_a_stream, steps) for steps in (20_000, 200_000))
    yield timing.target(
        "a stream of 3 GB for one of 0.3: growth in GB", long - short, 0.05, most=True
    )


def main():
    parts = {part.__name__: part for part in (pieces, callbacks, iterators, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--json", type=Path)
    options, report = parser.parse_args(), timing.machine()
    print("{device}, jax {jax}".format(**report))
    report["targets"] = [target for name in options.parts for target in parts[name]()]
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
