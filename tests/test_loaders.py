import itertools
import signal
import time
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxdescent as jd
from jaxdescent.runtime import feed, wave
from jaxdescent.trace import loaders, tally, tape
from tests.common import batches_of, cpu_only, distance, library, line_loss, optax_path, regression

PARAMS, DATA = regression()
EPOCH = batches_of(DATA, 8, 1)  # of 8, 8 and 6 rows


def fit(data, **options):
    return jd.fit(line_loss, PARAMS, data, **{"learning_rate": 0.1, "optimizer": "sgd"} | options)


def by_optax(batches, rate=0.1):
    return optax_path(line_loss, PARAMS, batches, optax.sgd(rate))[0]["w"][-1]


class Tensor:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class TorchLike:
    """It has a length, gives lists of tensors, and writes each batch over the last."""

    def __len__(self):
        return 3

    def __iter__(self):
        buffers = [np.zeros_like(x, float) for x in EPOCH[0]]
        for batch in EPOCH:
            for buffer, x in zip(buffers, batch, strict=True):
                buffer[: len(x)] = x
            yield [Tensor(buffer[: len(batch[0])]) for buffer in buffers]


class Rewinding:
    def __iter__(self):
        self.left = list(EPOCH)
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


def with_grain():
    rows = library("grain").MapDataset.source(list(zip(*DATA, strict=True)))
    return rows.batch(8).to_iter_dataset()


@pytest.mark.parametrize(
    ("make", "budget"),
    [
        (TorchLike, {"epochs": 4, "engine": "fused"}),
        (Rewinding, {"epochs": 4}),
        (with_grain, {"epochs": 4}),
        (lambda: lambda: EPOCH, {"steps": 12}),
        (lambda: itertools.cycle(EPOCH), {"steps": 12}),
        (lambda: (batch for batch in EPOCH * 4), {"epochs": 1}),
        (lambda: iter(jax.device_put(EPOCH * 4)), {"epochs": 1}),
    ],
)
def test_every_kind_trains_as_optax_does(make, budget):
    run = fit(make(), **budget)
    assert_allclose(run.params["w"], by_optax(EPOCH * 4), rtol=1e-5)
    assert run.steps == 12 and run.loss == run.history.loss[-2] == run.history.loss[-1]


@settings(max_examples=8)
@given(st.lists(st.sampled_from([4, 4, 3, 1]), max_size=12), st.integers(1, 5))
def test_short_batches_anywhere(sizes, history_length):
    batches = [
        jax.tree.map(lambda x, n=n, s=s: x[n : n + s], DATA) for n, s in enumerate([4, *sizes])
    ]
    run = fit(iter(batches), steps=len(batches), history_length=history_length)
    assert_allclose(run.params["w"], by_optax(batches), rtol=1e-4, atol=1e-6)


def test_all_runs_see_the_same_batches_and_no_more_are_taken():
    def noisy(params, batch, key):
        return line_loss(params, batch) + 0 * jax.random.normal(key), {"top": batch[1].max()}

    stream = iter(EPOCH * 3)
    call = {"optimizer": "sgd", "steps": 7, "seeds": 3, "has_aux": True}
    result = jd.sweep(
        noisy, PARAMS, stream, learning_rates=[0.01, 0.1], validation=iter(EPOCH), **call
    )
    assert len(list(stream)) == 2
    for place, seed in np.ndindex(2, 3):
        run = result[place, seed]
        assert_allclose(run.params["w"], by_optax((EPOCH * 3)[:7], run.learning_rate), rtol=1e-5)
        assert run.validation_loss == pytest.approx(float(line_loss(run.params, DATA)), rel=1e-5)
    assert_allclose(
        run.history.aux["top"], [y.max() for _, y in (*EPOCH, *EPOCH, EPOCH[0], EPOCH[0])]
    )


@cpu_only
def test_a_slow_or_long_loader_gives_the_same_bits(monkeypatch):
    expected = fit(lambda: EPOCH, epochs=40, history_length=10)
    monkeypatch.setattr(feed, "FETCH_SECONDS", -1)
    monkeypatch.setattr(loaders, "AHEAD_BYTES", 1)
    assert_array_equal(
        fit(lambda: EPOCH, epochs=40, history_length=10).history.loss, expected.history.loss
    )


def test_resuming_finds_its_place():
    batches = [jax.tree.map(lambda x, n=n: x[n : n + 4], DATA) for n in range(9)]
    expected, stream = by_optax(batches), iter(batches)
    half = fit(stream, steps=4)
    most = fit(stream, steps=7, resume=half)
    for data, earlier in (stream, most), (iter(batches), most), (lambda: batches, half):
        assert_allclose(fit(data, steps=9, resume=earlier).params["w"], expected, rtol=1e-5)


class Shuffling:
    def __init__(self, seed, sign=1):
        self.rng, self.sign = np.random.default_rng(seed), sign

    def __iter__(self):
        order = self.rng.permutation(22)
        return iter(batches_of((DATA[0][order], self.sign * DATA[1][order]), 11, 1))


def test_resuming_takes_a_new_shuffle_but_no_other_data(tmp_path):
    fit(Shuffling(0), epochs=2, checkpoint=tmp_path)
    for other in Shuffling(0, sign=-1), iter(Shuffling(1)):
        with pytest.raises(ValueError, match="different data"):
            fit(other, epochs=2, checkpoint=tmp_path)
    longer = fit(Shuffling(1), epochs=3, resume=tmp_path)
    assert longer.steps == 6 and "not over all the data" in str(longer)
    with pytest.raises(ValueError, match="shuffled anew, pass assume_same"):  # no seed would do
        fit(Shuffling(0), epochs=3, resume=longer)


@pytest.mark.parametrize("stop", [1, 2, 4])
def test_a_checkpoint_or_finished_work_needs_the_same_order(stop, tmp_path):
    call = {"epochs": 2, "eval_every": 1}
    fit(Shuffling(0), checkpoint=tmp_path, callback=lambda run: run.steps == stop, **call)
    for earlier in ["checkpoint", "resume"][: 1 + (stop == 4)]:
        with pytest.raises(ValueError, match=r"same rows in another order.*assume_same='data'"):
            fit(Shuffling(1), **call, **{earlier: tmp_path})
    assert fit(Shuffling(1), checkpoint=tmp_path, assume_same="data", **call).steps == 4


def test_the_same_rows_cut_into_other_batches_are_other_data(tmp_path):
    def cut(*places):
        return lambda: np.split(np.arange(9.0), places)

    jd.fit(distance, 0.0, cut(4, 6), epochs=1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="different data"):
        jd.fit(distance, 0.0, cut(4, 7), epochs=1, checkpoint=tmp_path)


def test_an_iterator_that_other_work_has_used_is_other_data():
    first, other = fit(iter(EPOCH * 2), steps=2), iter([EPOCH[0]] * 6)
    fit(other, steps=2)
    with pytest.raises(ValueError, match="different data"):
        fit(other, steps=4, resume=first)


def test_a_callback_that_gives_values_needs_the_callers_word():
    def loss(params, batch):
        one = jax.pure_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), np.float32))
        return one * line_loss(params, batch)

    def call(**more):
        return jd.fit(loss, PARAMS, lambda: EPOCH, optimizer="sgd", learning_rate=0.1, **more)

    first = call(epochs=1)
    with pytest.raises(ValueError, match=r"code in a callback.*on a loader.*assume_same='code'"):
        call(epochs=2, resume=first)
    longer = call(epochs=2, resume=first, assume_same="code")
    assert_allclose(longer.params["w"], by_optax(EPOCH * 2), rtol=1e-5)


def test_callbacks_that_only_log_or_raise_need_no_check():
    def loss(params, batch):
        value = line_loss(params, batch)
        jax.debug.callback(lambda _: None, value)
        return library("equinox").error_if(value, value > 1e9, "too large")

    first = jd.fit(loss, PARAMS, lambda: EPOCH, epochs=1)
    assert jd.fit(loss, PARAMS, lambda: EPOCH, epochs=2, resume=first).steps == 6


@pytest.mark.parametrize("make", [iter, lambda batches: lambda: batches])
@pytest.mark.parametrize("steps", [3, 4])
def test_a_change_in_any_batch_that_was_used_is_refused(make, steps, tmp_path):
    done = fit(make([*EPOCH, EPOCH[0]]), steps=3, checkpoint=tmp_path)
    x, y = EPOCH[2]
    for changed in (x, y + (np.arange(6) == 5)), (x, y[::-1]):
        with pytest.raises(ValueError, match="different data"):
            fit(make([*EPOCH[:2], changed, EPOCH[0]]), steps=steps, checkpoint=tmp_path)
    again = fit(make([*EPOCH, EPOCH[1]]), steps=steps, checkpoint=tmp_path)  # the last was unused
    assert done.steps == 3
    assert_allclose(again.params["w"], by_optax([*EPOCH, EPOCH[1]][:steps]), rtol=1e-5)


def test_a_pass_that_has_grown_is_other_data():
    first = fit(lambda: EPOCH[:2], steps=5)
    with pytest.raises(ValueError, match="different data"):
        fit(lambda: EPOCH, steps=6, resume=first)
    longer = fit(lambda: EPOCH[:2], steps=6, resume=first)
    assert_allclose(longer.params["w"], by_optax(EPOCH[:2] * 3), rtol=1e-5)


def dropping_last(seed, values, size):
    rng = np.random.default_rng(seed)
    return lambda: list(rng.permutation(values)[: len(values) // size * size].reshape(-1, size))


def on_values(seed, values, size, **call):
    return jd.fit(distance, 0.0, dropping_last(seed, values, size), **call)


@pytest.mark.parametrize("steps", [3, 4, 8, 10])
def test_a_new_shuffle_must_hold_every_row_that_was_used(steps):
    values = np.arange(40.0)
    run = on_values(0, values, 10, steps=steps)
    for seed in 1, 2:  # and what has been resumed can be resumed again
        row = np.random.default_rng(0).permutation(40)[29]
        with pytest.raises(ValueError, match="different data"):
            on_values(seed, values + 0.5 * (values == row), 10, steps=run.steps + 3, resume=run)
        run = on_values(seed, values, 10, steps=run.steps + 3, resume=run)
    assert run.steps == steps + 6


def test_rows_that_are_dropped_at_random_need_a_seed_or_the_callers_word():
    values = np.arange(42.0)
    first = on_values(0, values, 10, epochs=5)
    unbroken = on_values(0, values, 10, epochs=6)
    for more in {}, {"assume_same": "data"}:
        assert on_values(0, values, 10, epochs=6, resume=first, **more).params == unbroken.params
    for seed, other in (1, values), (0, np.arange(43.0)):
        with pytest.raises(
            ValueError, match=r"different data.*the seed that it had, or pass assume_same='data'"
        ):
            on_values(seed, other, 10, epochs=6, resume=first)
    assert on_values(1, values, 10, epochs=6, resume=first, assume_same=["data"]).steps == 24


def test_a_stream_that_is_vouched_for_goes_on_from_where_it_stands():
    first = fit(iter(EPOCH[:1] * 4), steps=4)
    run = fit(iter(EPOCH[1:]), steps=6, resume=first, assume_same="data")
    assert_allclose(run.params["w"], by_optax(EPOCH[:1] * 4 + EPOCH[1:]), rtol=1e-5)
    with pytest.raises(ValueError, match=r"assume_same is True.*'data'"):
        fit(iter(EPOCH), steps=6, resume=first, assume_same=True)


def test_the_same_rows_drawn_with_other_weights_are_other_data():
    def sampler(seed, weights):
        rng = np.random.default_rng(seed)
        return lambda: list(rng.choice([0.0, 1.0], (4, 50), p=weights))

    for steps in 3, 12:
        first = jd.fit(distance, 0.0, sampler(0, [0.5, 0.5]), steps=steps)
        with pytest.raises(ValueError, match="different data"):
            jd.fit(distance, 0.0, sampler(1, [0.9, 0.1]), steps=steps, resume=first)


def test_a_loader_that_changes_only_in_a_later_epoch_is_other_data():
    def loader(late):
        passes = iter([EPOCH, EPOCH, late, EPOCH])
        return lambda: next(passes)

    changed = [(x, y + 1) for x, y in EPOCH]
    for before, after in (changed, EPOCH), (EPOCH, changed):
        first = fit(loader(before), steps=9)
        assert fit(loader(before), steps=12, resume=first).steps == 12
        with pytest.raises(ValueError, match="different data"):
            fit(loader(after), steps=9, resume=first)


def test_past_the_rows_that_are_kept_a_new_shuffle_goes_on_only_from_a_whole_pass(monkeypatch):
    monkeypatch.setattr(tally, "MOST_ROWS", 16)
    values = np.arange(40.0)
    whole, part = (on_values(0, values, 10, steps=steps) for steps in (8, 7))
    assert on_values(1, values, 10, steps=9, resume=whole).steps == 9
    assert on_values(0, values, 10, steps=9, resume=part).steps == 9
    with pytest.raises(ValueError, match="different data"):
        on_values(1, values, 10, steps=9, resume=part)


@given(st.lists(st.integers(0, 5), max_size=6), st.lists(st.integers(0, 5), max_size=12))
def test_rows_are_found_as_often_as_they_were_used(rows, others):
    arrays = (np.array(x, np.uint64) for x in (rows, others))
    assert tally.are_among(*arrays) == (Counter(rows) <= Counter(others))


def test_new_runs_need_the_order_that_the_others_had():
    call, loader = {"epochs": 2, "validation": Shuffling(2)}, Shuffling(0)
    first = jd.sweep(line_loss, PARAMS, loader, learning_rates=[0.1], **call)
    wider = call | {"learning_rates": [0.1, 0.2], "resume": first}
    with pytest.raises(ValueError, match="shuffled anew"):
        jd.sweep(line_loss, PARAMS, loader, **wider)
    assert jd.sweep(line_loss, PARAMS, Shuffling(0), **wider).loss[0] == first.loss[0]


@pytest.mark.parametrize("stop", [2, 4])
def test_runs_catch_up_on_another_shuffle_only_on_the_callers_word(stop, tmp_path):
    def sweep(seed, **more):
        call = {"learning_rates": [0.1], "grid": {"nesterov": [False, True]}, "epochs": 2}
        return jd.sweep(line_loss, PARAMS, Shuffling(seed), **call, **more)

    def files():
        return {file: file.read_bytes() for file in tmp_path.glob("*.safetensors")}

    partial = sweep(0, checkpoint=tmp_path, callback=lambda so_far: so_far.steps.max() == stop)
    before = files()
    with pytest.raises(ValueError, match="shuffled anew"):
        sweep(1, checkpoint=tmp_path)
    assert files() == before and partial.steps.max() == stop
    assert sweep(1, resume=tmp_path, assume_same="data").steps.min() == 4
    assert sweep(0, checkpoint=tmp_path).loss.tolist() == sweep(0).loss.tolist()


@pytest.mark.parametrize("more", [{"prune": 1}, {"patience": 1}])
def test_ctrl_c_in_the_first_chunk_leaves_the_batches_known(more, tmp_path, monkeypatch):
    def sweep(sign):
        call = {"learning_rates": np.geomspace(3, 9, 32), "validation": DATA, "epochs": 4}
        call |= {"optimizer": "sgd", "engine": "fused", "checkpoint": tmp_path}
        return jd.sweep(line_loss, PARAMS, Shuffling(0, sign), **call, **more)

    def pressing(*args):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.05)  # the main thread takes it
        advance(*args)

    advance = wave.Waves._advance
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        once = iter([pressing])
        patch.setattr(wave.Waves, "_advance", lambda *args: next(once, advance)(*args))
        sweep(1)
    with pytest.raises(ValueError, match="different data"):
        sweep(-1)


def test_a_wider_sweep_on_another_shuffle_is_refused_before_any_step(tmp_path):
    def sweep(seed, epochs, choices):
        call = {"learning_rates": [0.1], "grid": {"nesterov": choices}, "keep": "state"}
        return jd.sweep(
            line_loss, PARAMS, Shuffling(seed), epochs=epochs, checkpoint=tmp_path, **call
        )

    first = sweep(0, 2, [False])
    with pytest.raises(ValueError, match="shuffled anew"):
        sweep(1, 3, [False, True])
    assert sweep(0, 2, [False]).loss == first.loss


@pytest.mark.parametrize("ahead", [512, 1])
def test_ctrl_c_waits_for_an_iterator(ahead, monkeypatch):
    def stream():
        for number, batch in enumerate(EPOCH[:2] * 3):
            if number == 2:
                signal.raise_signal(signal.SIGINT)
            yield batch

    monkeypatch.setattr(loaders, "PEEKED", ahead)
    with pytest.raises(jd.Interrupted) as caught:
        fit(batches := stream(), steps=6)
    for data, expected in (batches, EPOCH[:2] * 3), (iter(EPOCH * 2), EPOCH * 2):
        run = fit(data, steps=6, resume=caught.value.partial)  # no step was taken, so any will do
        assert_allclose(run.params["w"], by_optax(expected), rtol=1e-5)


def test_a_run_that_stops_leaves_the_later_batches():
    stream = (np.full(2, float(n)) for n in range(40))
    call = {"optimizer": "sgd", "learning_rate": 1, "eval_every": 1, "validation": np.zeros(1)}
    assert jd.fit(distance, 0.0, stream, steps=40, patience=3, **call).steps == 3
    assert jd.fit(distance, 0.0, stream, steps=1, **call).params == 3


def test_an_easy_first_batch_hides_no_progress():
    rows = [np.zeros(2)] + [np.full(2, 3.0)] * 7
    result = jd.sweep(
        distance, 0.0, lambda: rows, optimizer="sgd", epochs=8, learning_rates=[1e-3, 0.1]
    )
    assert "no_progress" not in result.verdict.flags and result.best.learning_rate == 0.1


def test_batches_fetched_ahead_of_a_stop_are_not_lost():
    stream = (batch for batch in EPOCH * 4)
    first = fit(stream, steps=12, eval_every=2, callback=lambda run: True)
    run = fit(stream, steps=12, eval_every=2, resume=first)  # from a short batch on
    assert_allclose(run.params["w"], by_optax(EPOCH * 4), rtol=1e-5)

    stream, call = itertools.cycle(EPOCH), {"steps": 4, "keep": "state", "optimizer": "sgd"}
    first = jd.sweep(line_loss, PARAMS, stream, learning_rates=[0.1], **call)
    with pytest.raises(ValueError, match="does not stand at step 0"):
        jd.sweep(line_loss, PARAMS, stream, learning_rates=[0.1, 0.2], resume=first, **call)


def test_sweeps_rank_by_more_than_the_last_batch():
    rows = [np.zeros(2)] * 7 + [np.ones(2)]
    result = jd.sweep(
        distance, 0.5, lambda: rows * 2, optimizer="sgd", epochs=4, learning_rates=[0, 0.1]
    )
    assert result.loss.argmin() == 0 and result.best.learning_rate == 0.1
    assert_allclose(
        result.metrics["recent_loss"], result.history.loss[..., -17:-1].mean(axis=-1), rtol=1e-5
    )
    assert "raised the loss" not in str(result)


@pytest.mark.parametrize("in_memory", [2**28, 1000])
def test_every_variant_gets_the_same_shuffles(in_memory, monkeypatch):
    monkeypatch.setattr(tape, "MEMORY_BYTES", in_memory)
    call = {"epochs": 4, "validation": DATA, "seeds": 1, "fresh_seeds": 2, "max_rates": 8}
    table = jd.compare(line_loss, PARAMS, Shuffling(0), optimizers={"a": "sgd", "b": "sgd"}, **call)
    assert table.ranks == {"a": 1, "b": 1} and table.standings[0].score == table.standings[1].score


def test_a_loader_that_repeats_only_its_first_batch_is_not_compared_unfairly(monkeypatch):
    def sweep(data):
        call = {"learning_rates": [0.1], "grid": {"nesterov": [False, True]}, "steps": 2}
        return jd.sweep(distance, 0.0, data, **call)

    monkeypatch.setattr(tape, "MEMORY_BYTES", 1)
    assert sweep(lambda: [np.ones(2)] * 2).steps.min() == 2
    passes = itertools.count()
    with pytest.raises(ValueError, match="batch 2 is not the one that earlier runs had"):
        sweep(lambda: [np.ones(2), np.full(2, float(next(passes)))])


def test_shuffles_that_no_disk_could_keep_are_refused_at_once():
    with pytest.raises(MemoryError, match="same order each time"):
        jd.tune(
            lambda w, x: distance(w, x[:, 0]), 0.0, lambda: [np.random.rand(2**16, 1)], steps=2**30
        )


def test_held_out_frames_are_matched_by_name():
    frame = pd.DataFrame(DATA[0], columns=list("abc"))
    run = fit(
        iter([(frame, DATA[1])]), steps=1, validation=iter([(frame[list("cab")], DATA[1])] * 2)
    )
    assert run.validation_loss == pytest.approx(float(line_loss(run.params, DATA)), rel=1e-5)


def test_nan_is_laid_on_its_batch_unless_the_loss_masks_it(tmp_path):
    clean, gap = np.ones(2), np.array([1, np.nan])
    with pytest.raises(ValueError, match="data holds NaN or infinity in batch 3"):
        jd.fit(distance, 0.0, iter([clean, clean, gap, clean]), steps=4, checkpoint=tmp_path)
    assert (
        jd.fit(distance, 0.0, iter([clean] * 4), steps=4, checkpoint=tmp_path).status == "finished"
    )
    call = {"optimizer": "sgd", "learning_rate": 1e15, "steps": 6}
    run = jd.fit(
        lambda w, x: distance(w, jnp.nan_to_num(x)), 0.0, iter([clean] + [gap] * 5), **call
    )
    assert run.status == "diverged"


def broken():
    yield from EPOCH[:2]
    raise OSError("a bad file")


@pytest.mark.parametrize(
    ("make", "budget", "message"),
    [
        (lambda: iter(EPOCH[:2]), {"steps": 5}, "ended after 2 batches, but the budget is 5"),
        (lambda: (b for b in EPOCH[:2]), {"epochs": 2}, "ended after 2 batches.*fresh iterator"),
        (
            lambda: iter([*EPOCH[:2], DATA]),
            {"steps": 5},
            r"data\[0\] is float32\[22, 3\] in batch 3",
        ),
        (
            lambda: iter([*EPOCH[:2], (DATA[0][:8, :2], DATA[1][:8])]),
            {"steps": 5},
            r"\[8, 2\] in batch 3",
        ),
        (lambda: iter([*EPOCH[:2], DATA[0]]), {"steps": 5}, "batch 3 of data.*same structure"),
        (
            lambda: type("Liar", (TorchLike,), {"__len__": lambda _: 2})(),
            {"epochs": 2},
            "should have 2",
        ),
        (broken, {"steps": 5}, "a bad file"),
    ],
)
def test_a_fault_keeps_the_steps_before_it(make, budget, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message) as caught:
        fit(make(), checkpoint=tmp_path, **budget)
    run = caught.value.partial
    assert (run.status, run.steps) == ("interrupted", 2) and np.isfinite(run.loss)
    assert_allclose(run.params["w"], by_optax(EPOCH[:2]), rtol=1e-5)
    if message == "a bad file":
        again = fit(iter(EPOCH * 2), checkpoint=tmp_path, **budget)
        assert_allclose(again.params["w"], by_optax((EPOCH * 2)[:5]), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"cv": 3}, {"batch_size": 4}, {"tol": 0.1}, {"patience": 2}, {"metrics": {"m": line_loss}}],
)
def test_what_needs_all_the_rows_is_refused_before_a_batch_is_taken(options):
    stream = iter(EPOCH)
    with pytest.raises(
        ValueError, match=f"{next(iter(options))} was given, but data is an iterator"
    ):
        jd.sweep(line_loss, PARAMS, stream, learning_rates=[0.1], steps=3, **options)
    assert len(list(stream)) == 3
    with pytest.raises(ValueError, match=r"data gave no batches.*used up"):
        fit(stream, steps=1)


def test_searches_need_a_loader():
    call = {"optimizer": "sgd", "steps": 16, "validation": DATA}
    with pytest.raises(ValueError, match="can be read only once") as caught:
        jd.tune(line_loss, PARAMS, itertools.cycle(EPOCH[:2]), **call)
    assert caught.value.partial.best.validation_loss < 0.1
    assert jd.tune(line_loss, PARAMS, lambda: EPOCH[:2], **call).best.validation_loss < 0.02
    table = jd.compare(
        line_loss, PARAMS, lambda: EPOCH[:2], optimizers=["sgd"], steps=16, seeds=1, fresh_seeds=2
    )
    assert table.standings[0].score < 0.02 and table.standings[0].steps_to_target < 16
