"""The fused engine on a GPU: one launch runs a whole chunk, on JAX's own buffers and stream."""

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxdescent.backends import nvidia
from jaxdescent.backends.base import Work
from jaxdescent.backends.xla import XlaEngine
from jaxdescent.compiler.cuda import CudaSource, emit_cuda
from jaxdescent.compiler.pipeline import failures_as_unsupported, routine_of
from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.scan import alone

_SHARED_KILOBYTES = {"8.0": 163, "8.7": 163, "9.0": 227, "10.0": 227}


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that one block may have


def card_of(device: Any) -> Card:
    capability = getattr(device, "compute_capability", "")
    if not re.fullmatch(r"\d+\.\d", capability) or float(capability) < 8:
        raise UnsupportedError(f"on {device.device_kind}: it needs an NVIDIA GPU from Ampere on")
    return Card(device.core_count, 1024 * _SHARED_KILOBYTES.get(capability, 99))


@dataclass(frozen=True)
class GpuEngine(XlaEngine):
    """It lays out and shards its tiles as the XLA engine does."""

    threads: int = 1  # of a lane
    shared_bytes: int = 0  # that a lane may use
    blocks: int = 1  # on a multiprocessor at once
    name = "fused"

    def source(self, work: Work, lane: Any, inputs: Any) -> tuple[CudaSource, list[Any], Any]:
        """With the constants that it takes after the inputs, and the shapes of its results."""
        routine, results = routine_of(functools.partial(work, alone), lane, inputs)
        with failures_as_unsupported():
            source = emit_cuda(routine, self.threads, self.shared_bytes, self.blocks)
        return source, [buffer.contents for buffer in routine.constants], results

    def _on_one_device(self, work: Work, tile: Any, inputs: Any) -> Any:
        lanes = self.device_width
        lane = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tile)
        source, constants, results = self.source(work, lane, inputs)
        try:
            launch = nvidia.load(source, self.devices)
        except (RuntimeError, OSError) as error:
            raise UnsupportedError(f"this program: loading it failed with {error!r}") from error

        def callback(context: Any, outputs: list[Any], *arguments: Any) -> None:
            launch(context, lanes, [outputs[0], *arguments, *outputs[1:]])

        shapes, tree = jax.tree.flatten(results)
        workspace = jax.ShapeDtypeStruct((max(16, lanes * source.workspace_bytes),), np.uint8)
        outputs = [workspace, *(jax.ShapeDtypeStruct((lanes, *x.shape), x.dtype) for x in shapes)]
        arguments = [*jax.tree.leaves((tile, inputs)), *constants]
        return tree.unflatten(buffer_callback(callback, outputs)(*arguments)[1:])
