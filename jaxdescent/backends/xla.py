"""The XLA engine: `jit(scan(vmap(step)))`, sharded over the devices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdescent.backends.base import Kernel, Work
from jaxdescent.compiler.decompositions import FOR_GRAPHS
from jaxdescent.core.scan import alone
from jaxdescent.trace.cache import cached, compile_in_background


@dataclass(frozen=True)
class XlaEngine:
    """Between chunks, the lanes are the first axis; inside one, they are `axis`."""

    devices: tuple[Any, ...]
    device_width: int
    axis: int
    lane_seconds: float = field(compare=False)
    options: tuple[tuple[str, Any], ...] = ()
    in_turn: bool = field(default=False, kw_only=True)  # lanes take a step one after another
    in_graphs: bool = field(default=False, kw_only=True)  # on a GPU
    name = "xla"

    @property
    def width(self) -> int:
        return self.device_width * len(self.devices)

    @cached_property
    def _shardings(self) -> tuple[Any, Any]:
        """For lanes, and for what they share."""
        mesh = Mesh(np.array(self.devices), ("lanes",))
        return NamedSharding(mesh, PartitionSpec("lanes")), NamedSharding(mesh, PartitionSpec())

    def _on_one_device(self, work: Work, tile: Any, inputs: Any) -> Any:
        if self.device_width == 1:
            result = work(alone, jax.tree.map(lambda x: x[0], tile), inputs)
            return jax.tree.map(lambda x: x[None], result)

        def lift(function: Callable[..., Any]) -> Callable[..., Any]:
            if self.in_turn:
                return lambda lanes: jax.lax.map(function, lanes)
            return jax.vmap(function, self.axis, self.axis)

        def move(tree: chex.ArrayTree, source: int, destination: int) -> Any:
            return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree)

        tile, log = work(lift, move(tile, 0, self.axis), inputs)
        return move(tile, self.axis, 0), move(log, 1 if self.axis == 0 else -1, 0)

    def compile(self, work: Work, lane: Any, inputs: Any) -> Kernel:
        def on_tile(tile: Any, inputs: Any) -> Any:
            return self._on_one_device(work, tile, inputs)

        def build() -> Kernel:
            split, whole = self._shardings
            function = on_tile
            if len(self.devices) > 1:
                function = jax.shard_map(
                    on_tile,
                    mesh=split.mesh,
                    in_specs=(split.spec, whole.spec),
                    out_specs=split.spec,
                    check_vma=False,
                )
            tile = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((self.width, *x.shape), x.dtype), lane
            )
            return compile_in_background(
                function,
                (tile, inputs),
                dict(self.options),
                FOR_GRAPHS if self.in_graphs else {},
                in_shardings=(split, whole),
                out_shardings=split,
                donate_argnums=(0,) if hasattr(lane, "opt_state") else (),
            )

        return cached((self, work), (lane, inputs), build)

    def share(self, inputs: Any) -> Any:
        return jax.device_put(inputs, self._shardings[1])

    def load(self, lanes: Any) -> Any:
        # Tiles are donated, so no two leaves may share memory, with each other or with `lanes`.
        return jax.device_put(jax.tree.map(np.array, lanes), self._shardings[0])

    def unload(self, tile: Any) -> Any:
        return jax.tree.map(np.array, tile)
