"""Memory, scaling, early stopping and crashes: `python -m benchmarks.scale`."""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdescent as jd
from benchmarks import baseline, timing
from benchmarks.workloads import class_data, classifier, digits, linear
from examples import million_lanes
from jaxdescent.runtime import checkpoint
from jaxdescent.runtime.sizes import nbytes

PROCESSES = multiprocessing.get_context("spawn")


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(function, *args).result()


def many_networks():
    problem = classifier(class_data(60_000, 784, 10), 784, 128, 10)
    result = jd.sweep(
        *problem, learning_rates=np.geomspace(1e-5, 1e-2, 512), batch_size=128, steps=50
    )
    assert np.isfinite(result.loss).all()
    return peak_gigabytes()


def a_million_lanes():
    result = million_lanes.main()
    assert result.loss.size == 2**20 and result.best.loss < 1e-6
    return peak_gigabytes()


def sized(lanes=128, rows=50_000, epochs=4):
    """The warm time, and the peak memory beyond the data and the results."""
    loss, params, data = linear(rows, 32)
    options = {
        "optimizer": "sgd",
        "learning_rates": np.geomspace(1e-5, 1e-2, lanes),
        "batch_size": 32,
    }

    def call():
        return jd.sweep(loss, params, data, epochs=epochs, **options)

    held = nbytes((data, call().parts[0].outcome)) / 1e9
    return timing.alternate([call], 3)[0], peak_gigabytes() - held


def scaling():
    seconds, memory = in_a_new_process(sized)
    for name, size in {
        "lanes": (1280,),
        "rows": (128, 500_000),
        "steps": (128, 50_000, 40),
    }.items():
        longer, more = in_a_new_process(sized, *size)
        yield timing.target(f"ten times the {name}: times as long", longer / seconds, 11, most=True)
        name = f"ten times the {name}: growth in GB beyond the data and results"
        yield timing.target(name, more - memory, 0.1, most=True)


def early_stops():
    problem, sound = linear(20_000, 256), np.geomspace(1e-5, 1e-2, 512)
    mixed = np.where(
        np.arange(512) % 4, np.geomspace(0.5, 10, 512), sound
    )  # too high, as in a search

    def sweep_at(rates):
        return lambda: jd.sweep(
            *problem, optimizer="sgd", learning_rates=rates, batch_size=32, epochs=25
        )

    result = sweep_at(mixed)()
    assert (result.steps < result.steps.max() / 10).mean() == 0.75
    whole, thinned = timing.alternate([sweep_at(sound), sweep_at(mixed)], 3)
    yield timing.target(
        "share of the time when three quarters stop early", thinned / whole, 0.4, most=True
    )


def long_sweep(folder, epochs=60):
    problem, rates = classifier(digits(), 64, 32, 10), np.geomspace(1e-4, 1e3, 64)
    result = jd.sweep(
        *problem,
        learning_rates=rates,
        batch_size=32,
        epochs=epochs,
        schedule="cosine",
        checkpoint=folder,
    )
    return hashlib.sha256(
        b"".join(x.tobytes() for x in jax.tree.leaves(result.parts[0].outcome))
    ).hexdigest()


def doomed(folder, delay):
    """It saves after every chunk, so that many kills fall in mid-save."""
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))

    def always_due(_):
        if timer.ident is None:
            timer.start()
        return True

    checkpoint.Checkpoint.is_due = always_due
    long_sweep(folder)
    timer.join()


def kills(count=20):
    expected, chance, equal = long_sweep(None), random.Random(0), 0
    duration = timing.seconds(lambda: long_sweep(None))
    for _ in range(count):
        with tempfile.TemporaryDirectory() as folder:
            victim = PROCESSES.Process(
                target=doomed, args=(folder, chance.uniform(0, 0.9 * duration))
            )
            victim.start()
            victim.join()
            equal += victim.exitcode == -signal.SIGKILL and long_sweep(folder) == expected
    yield timing.target(f"of {count} kills, resumed with equal bits", equal, count)


def checkpoint_cost():
    save, spent = checkpoint.Checkpoint.save, []
    checkpoint.Checkpoint.save = lambda *args: spent.append(timing.seconds(lambda: save(*args)))
    long_sweep(None)
    with tempfile.TemporaryDirectory() as folder:
        whole = timing.seconds(lambda: long_sweep(folder, 900))
    checkpoint.Checkpoint.save = save
    yield timing.target(
        f"share of the time spent on {len(spent)} checkpoints", sum(spent) / whole, 0.03, most=True
    )


def ctrl_c():
    problem, sent = classifier(class_data(8192, 784, 10), 784, 128, 10), []

    def interrupt():
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(6, interrupt).start()
    try:
        jd.sweep(*problem, learning_rates=np.geomspace(1e-5, 1e-3, 64), batch_size=128, epochs=100)
    except KeyboardInterrupt:
        yield timing.target(
            "seconds from Ctrl-C to the exception", time.perf_counter() - sent[0], 1, most=True
        )


def memory():
    yield timing.target(
        "512 MLPs on 60,000 rows, peak GB", in_a_new_process(many_networks), 1.5, most=True
    )
    yield timing.target("a million lanes, peak GB", in_a_new_process(a_million_lanes), 1, most=True)


def first_call(call, cache):
    os.environ["XDG_CACHE_HOME"] = cache
    jax.block_until_ready(jax.numpy.zeros(1))
    return timing.seconds(call)


def many_leaves(count, by_hand=False):
    rng = np.random.default_rng(0)
    params = [(rng.standard_normal((8, 8), "f") / 20, np.zeros(8, "f")) for _ in range(count // 2)]
    data = rng.standard_normal((256, 8), "f")

    def loss(params, x):
        for w, b in params:
            x = x + jax.numpy.tanh(x @ w + b)
        return ((x - 1) ** 2).mean()

    if by_hand:
        return jax.jit(baseline.trainer(loss, optax.adam, 32, 1))(
            1e-3, params, data, jax.random.key(0)
        )
    return jd.fit(
        loss, params, data, optimizer=optax.adam, learning_rate=1e-3, batch_size=32, epochs=1
    )


def short_sweep():
    rates = np.geomspace(1e-4, 1e-1, 32)
    return jd.sweep(
        *classifier(digits(), 64, 32, 10), learning_rates=rates, batch_size=32, epochs=1
    )


def start_up():
    with tempfile.TemporaryDirectory() as cache:
        calls = [
            partial(many_leaves, 250),
            partial(many_leaves, 500),
            partial(many_leaves, 500, True),
        ]
        half, whole, by_hand = (in_a_new_process(first_call, call, cache) for call in calls)
        first, second = (in_a_new_process(first_call, short_sweep, cache) for _ in range(2))
    print(
        f"500 leaves: {whole:.1f} s, by hand {by_hand:.1f} s; "
        f"a sweep: {first:.2f} s, then {second:.2f} s"
    )
    yield timing.target("twice the leaves: times as long", whole / half, 2.3, most=True)
    yield timing.target("500 leaves, beside the hand-written loop", whole / by_hand, 1, most=True)
    yield timing.target(
        "a script's second start, beside its first", second / first, 1 / 3, most=True
    )


def main():
    parts = {
        part.__name__: part
        for part in (memory, start_up, scaling, early_stops, ctrl_c, checkpoint_cost, kills)
    }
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
