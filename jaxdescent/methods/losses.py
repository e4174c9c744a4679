"""Ready losses. Each is a mean over the batch, and none broadcasts its arguments."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

__all__ = [
    "absolute_error",
    "accuracy",
    "half_mean_squared_error",
    "logistic",
    "softmax_cross_entropy",
]

# A checkpoint of format version 1 knows its loss by a trace that had no care for infinite logits.
as_in_version_1 = jax.make_user_context(False)


def _paired(predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Both in one shape. A column against a vector is what people mean, so it is allowed."""
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    if predictions.shape != targets.shape and (
        predictions.shape != (*targets.shape, 1) and targets.shape != (*predictions.shape, 1)
    ):
        raise ValueError(
            f"predictions have shape {predictions.shape} but targets have shape {targets.shape}; "
            "give one target for each prediction"
        )
    dtype = jnp.result_type(predictions, targets, float)
    return predictions.astype(dtype), targets.reshape(predictions.shape).astype(dtype)


def _class_numbers(logits: Array, labels: Array) -> Array:
    if labels.shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        raise ValueError(
            f"logits have shape {logits.shape} but labels have shape {labels.shape}; give class "
            f"numbers shaped {logits.shape[:-1]}, or probabilities shaped like the logits"
        )
    return labels.reshape(logits.shape[:-1])


def _check_classes(logits: Array) -> None:
    if logits.ndim == 0 or logits.shape[-1] < 2:
        raise ValueError(
            f"logits have shape {logits.shape}, but need a last axis of two or more classes; "
            "for one logit a row, use jd.losses.logistic"
        )


def _without_impossible_classes(logits: Array, labels: Array) -> Array:
    """A class with logit -inf and probability 0 adds nothing."""
    if as_in_version_1.value:
        return optax.losses.softmax_cross_entropy(logits, labels)
    return optax.losses.safe_softmax_cross_entropy(logits, labels)


def _without_certain_rows(logits: Array, labels: Array) -> Array:
    """An infinite logit on the side of its label adds nothing."""
    if as_in_version_1.value:
        return optax.losses.sigmoid_binary_cross_entropy(logits, labels)
    certain = (logits == jnp.inf) & (labels == 1) | (logits == -jnp.inf) & (labels == 0)
    losses = optax.losses.sigmoid_binary_cross_entropy(jnp.where(certain, 0, logits), labels)
    return jnp.where(certain, 0, losses)


def half_mean_squared_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`mean((predictions - targets)**2) / 2`."""
    predictions, targets = _paired(predictions, targets)
    error = predictions - targets
    return optax.losses.l2_loss(jnp.abs(error) if jnp.iscomplexobj(error) else error).mean()


def absolute_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`mean(abs(predictions - targets))`."""
    predictions, targets = _paired(predictions, targets)
    return jnp.abs(predictions - targets).mean()


def logistic(logits: ArrayLike, labels: ArrayLike) -> Array:
    """Binary cross-entropy. Labels are 0 or 1, or probabilities; any other makes the loss NaN."""
    logits, labels = _paired(logits, labels)
    losses = _without_certain_rows(logits, labels)
    return jnp.where((labels < 0) | (labels > 1), jnp.nan, losses).mean()


def softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """Cross-entropy over the last axis, against class numbers or probabilities.

    A class number outside `range(classes)` makes the loss NaN.
    """
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    _check_classes(logits)
    if labels.shape == logits.shape:
        return _without_impossible_classes(logits, labels.astype(logits.dtype)).mean()
    labels = _class_numbers(logits, labels)
    whole = labels.astype(jnp.int32)
    losses = optax.losses.softmax_cross_entropy_with_integer_labels(logits, whole)
    # Left alone, a negative label would count from the end, and 0.5 would be class 0.
    return jnp.where((whole < 0) | (whole != labels), jnp.nan, losses).mean()


def accuracy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The share of rows whose largest logit is their label: a metric, with no gradient."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    _check_classes(logits)
    labels = labels.argmax(-1) if labels.shape == logits.shape else _class_numbers(logits, labels)
    return (logits.argmax(-1) == labels).mean()
