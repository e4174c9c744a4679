import math
from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxdescent.core.clock import Clock
from jaxdescent.core.timeline import Batching


def orders(rows, epochs, seed=0):
    clock = Clock(None, Batching(rows, rows, False, True), False)
    return np.asarray(jax.jit(lambda s: clock.ticks(s, np.int32(0), epochs).rows)(np.uint32(seed)))


@settings(max_examples=15)
@given(st.integers(2, 70_000), st.integers(0, 2**32 - 2))
def test_each_epoch_has_every_row_once(rows, seed):
    assert (np.sort(orders(rows, 2, seed)) == np.arange(rows)).all()


@pytest.mark.parametrize("rows", [2, 3, 4, 5, 6])
def test_every_order_of_a_few_rows_is_as_likely(rows):
    counts = Counter(map(tuple, orders(rows, 30_000).tolist()))
    assert len(counts) == math.factorial(rows)
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("rows", [17, 256, 300, 1797])
def test_places_and_neighbours_are_uniform(rows):
    order = orders(rows, 4000)
    assert (
        stats.chisquare(
            np.bincount(order[:, 0] * 17 // rows),
            np.bincount(np.arange(rows) * 17 // rows) * 4000 / rows,
        ).pvalue
        > 1e-3
    )
    for apart in (1, 16):
        gaps = np.bincount(((order[:, apart:] - order[:, :-apart]) % rows).ravel())[1:]
        assert gaps.std() / gaps.mean() < 0.05


def test_seeds_and_epochs_give_different_orders():
    assert len({tuple(order) for seed in range(3) for order in orders(50, 3, seed)}) == 9
