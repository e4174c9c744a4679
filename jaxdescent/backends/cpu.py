"""The fused engine on the CPU: compiles routines for this processor, and runs them."""

import ctypes
import functools
import math
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np

from jaxdescent.backends import disk
from jaxdescent.backends.base import Kernel, Work
from jaxdescent.compiler.llvm import ALIGNMENT, ARCHITECTURES, AcrossLanes
from jaxdescent.compiler.llvm_inside import InsideALane
from jaxdescent.compiler.llvm_team import InATeam
from jaxdescent.compiler.loops import Routine
from jaxdescent.compiler.pipeline import failures_as_unsupported, routine_of
from jaxdescent.compiler.schedule import LANE, leading_schedule
from jaxdescent.compiler.targets import across_lanes, inside_a_lane
from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.scan import alone
from jaxdescent.core.traced import lasting_digests
from jaxdescent.trace.cache import cached, in_background, key_of

TINY_LINES = 3000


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

    def machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=2, jit=True)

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


def _emitter(routine: Routine, team: int) -> AcrossLanes:
    schedule = leading_schedule(routine.body)
    if schedule.tag_of(LANE) == "vector":
        return AcrossLanes(routine, schedule.width)
    return (
        InATeam(routine, schedule.width, team) if team > 1 else InsideALane(routine, schedule.width)
    )


@failures_as_unsupported()
def optimized_module(
    routine: Routine, pack: int, processor: Processor, team: int = 1
) -> tuple[Callable[[], Any], int]:
    """A function that gives the LLVM module and its target machine, and the arena's size."""
    if processor.architecture not in ARCHITECTURES:
        raise UnsupportedError(f"the processor {processor.triple}")
    width = processor.vector_lanes // routine.float_words
    if pack > 1:
        routine = across_lanes(routine, pack, processor.registers(pack * routine.float_words))
    else:
        routine = inside_a_lane(routine, width, processor.registers(1), team)
    emitter = _emitter(routine, team)
    text, arena_bytes = emitter.module(processor.architecture), emitter.arena_bytes

    def optimize() -> Any:
        machine = processor.machine()
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        # Unrolling speeds up only tiny models, and on large ones most passes only cost time.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling, tuning.loop_vectorization = True, False
        builder = llvm.create_pass_builder(machine, tuning)
        if text.count("\n") < TINY_LINES:
            passes = builder.getModulePassManager()
        else:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return module, machine

    return optimize, arena_bytes


_worker = threading.local()


def _arena(size: int) -> np.ndarray:
    """Scratch space that a thread keeps between calls, since fresh pages are slow to touch."""
    if len(getattr(_worker, "space", "")) < size + ALIGNMENT:
        _worker.space = np.empty(size + ALIGNMENT, np.uint8)
    return _worker.space[-_worker.space.ctypes.data % ALIGNMENT :]


class Interface(NamedTuple):
    """What it takes to call a kernel."""

    inputs: list[tuple[int, np.dtype, bool]]  # the size and type of each, and whether it varies
    constants: list[np.ndarray]
    results: Any
    pack: int
    arena_bytes: int
    team: int  # cores that share each lane


class CpuKernel:
    """For lanes laid out as (packs, *shape, pack). Its code is made in the background."""

    def __init__(self, interface: Interface, make_code: Callable[[], bytes]):
        self.interface, self.file, self.is_checked = interface, "", False

        @failures_as_unsupported()
        def load() -> tuple[Any, bytes, Any]:
            code, empty = make_code(), llvm.parse_assembly("", llvm.create_context())
            owner = llvm.create_mcjit_compiler(empty, this_processor().machine())
            owner.add_object_file(llvm.ObjectFileRef.from_data(code))
            owner.finalize_object()
            signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
            return signature(owner.get_function_address("kernel")), code, owner

        self._loading = in_background(load)

    def keep(self) -> None:
        """Once it has passed its check."""
        if not self.is_checked:
            disk.write(self.file, (self.interface, self._loading.result()[1]))
        self.is_checked = True

    def __call__(self, tile: Any, inputs: Any) -> Any:
        expected, constants, results, pack, arena_bytes, team = self.interface
        given = [np.asarray(leaf, order="C") for leaf in jax.tree.leaves((tile, inputs))]
        packs = len(given[0])
        for array, (size, dtype, varying) in zip(given, expected, strict=True):
            if array.size != size * (packs * pack if varying else 1) or array.dtype != dtype:
                raise TypeError(f"the kernel was not compiled for {array.dtype}{array.shape}")
        outputs = jax.tree.map(lambda x: np.empty((packs, *x.shape, pack), x.dtype), results)
        arrays = [*given, *constants, *jax.tree.leaves(outputs)]
        arena, run = _arena(arena_bytes), self._loading.result()[0]
        arrivals = np.zeros(32, np.int64)[16:]  # on a cache line of its own

        def take_part(member: np.ndarray) -> None:
            table = np.array([x.ctypes.data for x in (*arrays, member, arrivals)], np.uintp)
            run(table.ctypes.data, packs, arena.ctypes.data)

        # Threads of its own, since each waits for all the others and so must not queue.
        first, *others = np.arange(team, dtype=np.int64)[:, None]
        threads = [
            threading.Thread(target=take_part, args=[member], daemon=True) for member in others
        ]
        for thread in threads:
            thread.start()
        take_part(first)
        for thread in threads:
            thread.join()
        return outputs


def compile_packs(routine: Routine, results: Any, pack: int, team: int = 1) -> CpuKernel:
    """With a pack of 1, vectors run inside the lane."""
    optimize, arena_bytes = optimized_module(routine, pack, this_processor(), team)
    expected = [(b.size, np.dtype(b.dtype), b.varying) for b in routine.inputs]
    constants = [buffer.contents for buffer in routine.constants]

    def make_code() -> bytes:
        module, machine = optimize()
        return bytes(machine.emit_object(module))

    return CpuKernel(Interface(expected, constants, results, pack, arena_bytes, team), make_code)


@dataclass(frozen=True)
class CpuEngine:
    """A tile is `packs` packs of `pack` lanes. A pack goes through a whole chunk at a time."""

    pack: int
    packs: int
    lane_seconds: float = field(compare=False)
    team: int = 1  # cores that share each lane, with a pack of 1
    name = "fused"

    @property
    def width(self) -> int:
        return self.pack * self.packs

    def compile(self, work: Work, lane: Any, inputs: Any) -> Kernel:
        def build() -> Kernel:
            codes = lasting_digests(inputs)
            key = key_of(
                (work.__name__, self.pack, self.team, this_processor(), codes), (lane, inputs)
            )
            file = disk.name_of(re.sub(r"digest='\w+'", "", repr(key)))
            if kept := disk.read(file):
                kernel = CpuKernel(kept[0], lambda: kept[1])
            else:
                routine, results = routine_of(functools.partial(work, alone), lane, inputs)
                kernel = compile_packs(routine, results, self.pack, self.team)
            kernel.file, kernel.is_checked = file, bool(kept)
            return kernel

        return cached((CpuEngine, self.pack, self.team, work), (lane, inputs), build)

    def share(self, inputs: Any) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf, order="C"), inputs)

    def load(self, lanes: Any) -> Any:
        def packed(x: np.ndarray) -> np.ndarray:
            return np.moveaxis(x.reshape(self.packs, self.pack, *x.shape[1:]), 1, -1).copy()

        return jax.tree.map(packed, lanes)

    def unload(self, tile: Any) -> Any:
        def unpacked(x: np.ndarray) -> np.ndarray:  # np.moveaxis is slow enough to show
            return x.transpose(0, -1, *range(1, x.ndim - 1)).reshape(self.width, *x.shape[1:-1])

        return jax.tree.map(unpacked, tile)
