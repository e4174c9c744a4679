"""A keyed permutation of rows that can be read at any position, with no sort and no table."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def mix(x: Array) -> Array:
    """Scramble 32 bits, one to one. The constants are those of MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def shuffled(position: Array, key: Array, rows: int, is_one_step: bool = False) -> Array:
    """The row at `position` in the order that `key` picks. Both are uint32, and broadcast.

    Each round rotates the positions, lays all but a few of them out as a grid, shifts each line
    of the grid by a hash of its number, and transposes: a Feistel round. The rotation brings the
    few left over into the next round's grid.
    """
    bits = max(1, (rows.bit_length() - 1) // 2)
    columns, lines = np.uint32(1 << bits), np.uint32(rows >> bits)

    def one_round(number: Array, x: Array) -> Array:
        round_key = mix(key + (number.astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9))
        x = x + round_key % np.uint32(rows)
        x = jnp.minimum(x, x - np.uint32(rows))  # the difference wraps around when negative
        line = x >> bits
        column = (x + mix(line ^ round_key)) & (columns - 1)
        return jnp.where(line < lines, column * lines + line, x)

    # A small grid takes in few random bits a round.
    rounds = 32 if rows < 256 else 6
    return jax.lax.fori_loop(0, rounds, one_round, position, unroll=is_one_step and rounds == 6)
