import jax
import numpy as np

from jaxdescent.backends.cpu import CpuEngine, compile_packs
from jaxdescent.compiler.pipeline import routine_of


def run_fused(program, lanes, shared=(), pack=8, team=1):
    """`vmap(program)` over the first axis of `lanes`, by the fused engine."""
    engine = CpuEngine(pack, len(jax.tree.leaves(lanes)[0]) // pack, 0)
    shared = jax.tree.map(np.asarray, shared)
    kernel = compile_packs(
        *routine_of(program, jax.tree.map(lambda x: x[0], lanes), shared), pack, team
    )
    return engine.unload(kernel(engine.load(lanes), shared))
