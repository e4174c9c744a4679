"""What a seed gives a run at each step, its rows and its key; and the schedule's factor."""

from dataclasses import dataclass, field
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdescent.core.shuffle import mix, shuffled
from jaxdescent.core.timeline import NO_ROWS, Batching
from jaxdescent.core.traced import Traced


class Ticks(NamedTuple):
    """A stretch of the clock, with an entry for each step. A field not needed is None."""

    first: chex.Array  # the number of the first step
    rows: chex.Array | None
    factor: chex.Array | None
    key: chex.PRNGKey | None


def key_data(seed: chex.Array, step: chex.Numeric) -> Array:
    """The raw Threefry key of a step. Step -1 gives the key used in evaluation."""
    stream = mix(jnp.asarray(seed, jnp.uint32) + np.uint32(0x9E3779B9))
    return jnp.stack(jnp.broadcast_arrays(stream, jnp.asarray(step).astype(jnp.uint32)), axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clock:
    schedule: Traced | None
    batching: Batching = field(metadata={"static": True})
    has_keys: bool = field(metadata={"static": True})

    @property
    def depends_on_seed(self) -> bool:
        return self.has_keys or (self.batching.size is not None and self.batching.shuffle)

    @property
    def seeded_part(self) -> "Clock":
        """Without the schedule, which is the same for every seed."""
        return Clock(None, self.batching, self.has_keys)

    @property
    def common_part(self) -> "Clock":
        return Clock(self.schedule, NO_ROWS, False)

    def ticks(self, seed: Array, first: Array, length: int) -> Ticks:
        steps = first + jnp.arange(length, dtype=jnp.int32)
        return Ticks(
            first,
            None if self.batching.size is None else self._rows(seed, steps, self.batching.size),
            None if self.schedule is None else jax.vmap(self.schedule)(steps),
            key_data(seed, steps) if self.has_keys else None,
        )

    def _rows(self, seed: Array, steps: Array, size: int) -> Array:
        rows = self.batching.rows
        epoch, batch = jnp.divmod(
            steps.astype(jnp.uint32)[:, None], np.uint32(self.batching.steps_per_epoch)
        )
        # Places past the end fill out the short last batch; the step never reads them.
        place = jnp.minimum(batch * size + jnp.arange(size, dtype=jnp.uint32), rows - 1)
        if self.batching.shuffle:
            place = shuffled(place, mix(mix(seed + np.uint32(1)) + epoch), rows, len(steps) == 1)
        return place.astype(jnp.int32)
