import math

import jax
import numpy as np
import pytest

from jaxdescent import losses

PAIRED = [losses.half_mean_squared_error, losses.absolute_error, losses.logistic]


def test_values_by_hand():
    assert losses.half_mean_squared_error([1, 4], [0, 1]) == 2.5
    assert losses.absolute_error([1.0, -4.0], [0, 1]) == 3
    assert losses.logistic([0.0, 1000.0], [1, 0]) == pytest.approx((math.log(2) + 1000) / 2)
    logits = np.log([[1.0, 3.0], [1.0, 1.0]])
    for labels in ([1, 0], [1.0, 0.0], [[1], [0]], [[0, 1], [1, 0]]):
        assert losses.softmax_cross_entropy(logits, labels) == pytest.approx(-math.log(3 / 8) / 2)
        assert losses.accuracy(logits, labels) == 1


@pytest.mark.parametrize("loss", PAIRED)
def test_a_column_is_never_broadcast(loss):
    predictions, targets = np.array([0.2, 0.9, -1]), np.array([0.0, 1, 1])
    assert (
        loss(predictions[:, None], targets)
        == loss(predictions, targets[:, None])
        == loss(predictions, targets)
    )
    with pytest.raises(ValueError, match=r"\(3, 3\).*\(3,\)"):
        loss(np.eye(3), targets)


@pytest.mark.parametrize("label", [-1, 2, 0.5])
def test_a_bad_class_number_is_not_trained_on(label):
    assert np.isnan(losses.softmax_cross_entropy(np.zeros((1, 2)), [label]))


def test_labels_of_minus_one_are_not_taken_as_logistic_labels():
    assert np.isnan(losses.logistic([1.0, 1.0], [-1, 1]))


@pytest.mark.parametrize(
    ("loss", "logits", "labels", "expected"),
    [
        (losses.softmax_cross_entropy, [-np.inf, 1, 1, 1], [0, 0, 1, 0], np.log(3)),
        (losses.softmax_cross_entropy, [-np.inf, 1, 1, 1], 2, np.log(3)),
        (losses.logistic, [-np.inf, np.inf, 0], [0, 1, 1], np.log(2) / 3),
    ],
)
def test_an_infinite_logit_that_agrees_with_its_label_adds_nothing(loss, logits, labels, expected):
    value, gradient = jax.value_and_grad(loss)(np.array(logits, "f"), np.array(labels))
    assert value == pytest.approx(expected) and np.isfinite(gradient).all() and gradient.any()
