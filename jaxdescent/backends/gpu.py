"""The fused engine on a GPU: one launch runs a whole chunk, on JAX's own buffers and stream."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxdescent.backends import nvidia
from jaxdescent.backends.base import Work
from jaxdescent.backends.xla import XlaEngine
from jaxdescent.compiler.cuda import emit_cuda
from jaxdescent.compiler.pipeline import routine_of
from jaxdescent.core.scan import alone


def shared_memory_limit(capability: str) -> int:
    """The most that one block may have, in bytes."""
    return 1024 * {"8.0": 163, "8.7": 163, "9.0": 227, "10.0": 227}.get(
        capability, 99 if float(capability) > 8 else 48
    )


@dataclass(frozen=True)
class GpuEngine(XlaEngine):
    """It lays out and shards its tiles as the XLA engine does."""

    threads: int = 1  # of a lane
    shared_bytes: int = 0  # that a lane may use
    name = "fused"

    def _on_one_device(self, work: Work, tile: Any, inputs: Any) -> Any:
        lanes = self.device_width
        lane = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tile)
        routine, results = routine_of(functools.partial(work, alone), lane, inputs)
        source = emit_cuda(routine, self.threads, self.shared_bytes)
        launch = nvidia.load(source, self.devices)

        def callback(context: Any, outputs: list[Any], *arguments: Any) -> None:
            launch(context, lanes, [outputs[0], *arguments, *outputs[1:]])

        shapes, tree = jax.tree.flatten(results)
        workspace = jax.ShapeDtypeStruct((max(16, lanes * source.workspace_bytes),), np.uint8)
        outputs = [workspace, *(jax.ShapeDtypeStruct((lanes, *x.shape), x.dtype) for x in shapes)]
        arguments = [*jax.tree.leaves((tile, inputs)), *(c.contents for c in routine.constants)]
        return tree.unflatten(buffer_callback(callback, outputs)(*arguments)[1:])
