"""The fused engine on the CPU: compiles routines for this processor, and runs them."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np

from jaxdescent.backends.base import Kernel, Work
from jaxdescent.compiler.blocking import block_reductions
from jaxdescent.compiler.fusion import with_epilogues
from jaxdescent.compiler.llvm import ALIGNMENT, ARCHITECTURES, AcrossLanes
from jaxdescent.compiler.llvm_inside import InsideALane
from jaxdescent.compiler.loops import Routine
from jaxdescent.compiler.pipeline import failures_as_unsupported, routine_of
from jaxdescent.compiler.vector_math import EXPANSIONS
from jaxdescent.compiler.vectors import with_vectors
from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.scan import alone
from jaxdescent.trace.cache import cached, in_background


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def vector_lanes(self) -> int:
        features = self.features.split(",")
        return 16 if "+avx512f" in features else 8 if "+avx" in features else 4

    def registers(self, pack: int) -> int:
        """How many vectors of `pack` lanes fit in its registers."""
        count = 32 if self.vector_lanes == 16 or self.architecture == "aarch64" else 16
        return count // math.ceil(pack / self.vector_lanes)


@functools.cache
def this_processor() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@failures_as_unsupported()
def optimized_module(
    routine: Routine, pack: int, processor: Processor
) -> tuple[Callable[[], Any], int]:
    """A function that gives the LLVM module and its target machine, and the arena's size."""
    if processor.architecture not in ARCHITECTURES:
        raise UnsupportedError(f"the processor {processor.triple}")
    width = processor.vector_lanes // routine.float_words
    if pack > 1:
        body = block_reductions(routine.body, processor.registers(pack * routine.float_words))
        emitter = AcrossLanes(routine._replace(body=body), pack)
    else:
        body = with_vectors(with_epilogues(routine.body, EXPANSIONS), width, processor.registers(1))
        emitter = InsideALane(routine._replace(body=body), width)
    text, arena_bytes = emitter.module(processor.architecture), emitter.arena_bytes

    def optimize() -> Any:
        target = llvm.Target.from_triple(processor.triple)
        machine = target.create_target_machine(processor.name, processor.features, opt=2, jit=True)
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        # Unrolling speeds up tiny models; for the rest it only doubles the time to compile.
        is_tiny = text.count("\n") < 3000
        tuning = llvm.create_pipeline_tuning_options(speed_level=2 if is_tiny else 1)
        tuning.loop_unrolling, tuning.loop_vectorization = is_tiny, False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return module, machine

    return optimize, arena_bytes


_worker = threading.local()


def _arena(size: int) -> np.ndarray:
    """Scratch space that a thread keeps between calls, since fresh pages are slow to touch."""
    if len(getattr(_worker, "space", "")) < size + ALIGNMENT:
        _worker.space = np.empty(size + ALIGNMENT, np.uint8)
    return _worker.space[-_worker.space.ctypes.data % ALIGNMENT :]


def compile_packs(function: Callable[[Any, Any], Any], lane: Any, inputs: Any, pack: int) -> Kernel:
    """`function(lane, inputs)`, for lanes laid out as (packs, *shape, pack)."""
    routine, results = routine_of(function, lane, inputs)
    optimize, arena_bytes = optimized_module(routine, pack, this_processor())
    constants = [buffer.contents for buffer in routine.constants]
    expected = [
        (b.size * (pack if b.varying else 1), np.dtype(b.dtype), b.varying) for b in routine.inputs
    ]

    @failures_as_unsupported()
    def load_code() -> tuple[Any, Any]:
        code = llvm.create_mcjit_compiler(*optimize())
        code.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        return signature(code.get_function_address("kernel")), code  # `code` owns the memory

    loading = in_background(load_code)

    def kernel(tile: Any, inputs: Any) -> Any:
        given = [np.asarray(leaf, order="C") for leaf in jax.tree.leaves((tile, inputs))]
        packs = len(given[0])
        for array, (size, dtype, varying) in zip(given, expected, strict=True):
            if array.size != size * (packs if varying else 1) or array.dtype != dtype:
                raise TypeError(f"the kernel was not compiled for {array.dtype}{array.shape}")
        outputs = jax.tree.map(lambda x: np.empty((packs, *x.shape, pack), x.dtype), results)
        arrays = [*given, *constants, *jax.tree.leaves(outputs)]
        table = np.array([array.ctypes.data for array in arrays], np.uintp)
        arena = _arena(arena_bytes)
        loading.result()[0](table.ctypes.data, packs, arena.ctypes.data)
        return outputs

    return kernel


@dataclass(frozen=True)
class CpuEngine:
    """A tile is `packs` packs of `pack` lanes. A pack goes through a whole chunk at a time."""

    pack: int
    packs: int
    lane_seconds: float = field(compare=False)
    name = "fused"

    @property
    def width(self) -> int:
        return self.pack * self.packs

    def compile(self, work: Work, lane: Any, inputs: Any) -> Kernel:
        def build() -> Kernel:
            return compile_packs(functools.partial(work, alone), lane, inputs, self.pack)

        return cached((CpuEngine, self.pack, work), (lane, inputs), build)

    def share(self, inputs: Any) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf, order="C"), inputs)

    def load(self, lanes: Any) -> Any:
        def packed(x: np.ndarray) -> np.ndarray:
            return np.moveaxis(x.reshape(self.packs, self.pack, *x.shape[1:]), 1, -1).copy()

        return jax.tree.map(packed, lanes)

    def unload(self, tile: Any) -> Any:
        return jax.tree.map(
            lambda x: np.moveaxis(x, -1, 1).reshape(self.width, *x.shape[1:-1]), tile
        )
