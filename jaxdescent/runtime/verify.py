"""Checks each new fused kernel against XLA before it is trusted with a job."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.backends.base import Engine, Kernel
from jaxdescent.backends.cpu import CpuKernel
from jaxdescent.backends.xla import XlaEngine
from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.program import TileInputs
from jaxdescent.core.scan import advance, evaluate
from jaxdescent.core.state import Lane, Point, first_lane
from jaxdescent.core.timeline import Segments
from jaxdescent.runtime.chunks import Chunks
from jaxdescent.runtime.tiles import lane_shapes, take
from jaxdescent.trace.cache import cached
from jaxdescent.trace.job import Job

# The reference runs once, so it should compile fast rather than run fast.
_QUICKLY = (("xla_backend_optimization_level", 0),)


def _reference_device() -> Any:
    """The CPU compiles soonest, and never rounds its matmuls. `JAX_PLATFORMS` may rule it out."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return jax.local_devices(backend="cpu" if "cpu" in (platforms or "cpu") else None)[0]


def _trial_lanes(job: Job, attempt: int) -> Lane:
    """Two different lanes, in a state where no term of an update vanishes."""
    rng = np.random.default_rng(attempt)

    def shaken(leaf: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal(leaf.shape) * 0.1 * (np.abs(leaf).mean() or 0.1)
        return (leaf + noise).astype(leaf.dtype)

    def filled(leaf: Any) -> np.ndarray:
        low, high = (0.1, 0.2) if jnp.issubdtype(leaf.dtype, jnp.floating) else (1, 4)
        return rng.uniform(low, high, (2, *leaf.shape)).astype(leaf.dtype)

    lanes = np.array([0, job.lanes - 1])
    start = job.start_of(lanes)
    rates = np.array([0.01, 0.003], start.hyper[0].dtype)
    point = Point(list(map(shaken, start.params)), start.state, [rates, *start.hyper[1:]])
    opt_state = list(map(filled, job.program.init.outputs))
    # With no score to beat, rounding cannot decide whether a lane has gained.
    best = job.program.to_beat(np, np.full((2, job.score_counts[0]), np.nan, job.score_dtype))
    return first_lane(point, opt_state, best, job.origin_of(lanes))


def _trial_segments(job: Job, tail: int) -> list[Segments]:
    """A step, a step on the short batch, and an evaluation, each on its own."""
    evaluations, checks = bool(job.timeline.evaluate_every), bool(job.timeline.check_every)
    rows = [(0, 1, 0, 1, 0, 0, 0, 0)]
    rows += [(0, 0, 1, 0, 0, 0, 0, 0)] * bool(tail)
    rows += [(0, 0, 0, 1, checks, evaluations, 0, 0)] * (evaluations or checks)
    return [Segments(*np.array(row, np.int32)[:, None]) for row in rows]


def _agree(ours: Any, theirs: Any, before: Any) -> bool:
    """To rounding, judged against the size of the change where there is a value `before`."""
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    finite = np.isfinite(theirs)
    if not np.array_equal(np.isfinite(ours), finite):
        return False
    change = np.abs(theirs - np.where(np.isfinite(before), before, 0))[finite].max(initial=0)
    allowed = 1e-3 * change + 2e-6 * np.abs(theirs[finite]).max(initial=0) + 1e-7
    return bool(np.abs(ours[finite] - theirs[finite]).max(initial=0) <= allowed)


class _Trial:
    """Creating it starts compiling the reference, alongside the kernels on trial."""

    def __init__(self, job: Job, engine: Engine, shared: TileInputs, chunks: Chunks):
        self.job, self.engine, self.shared, self.chunks = job, engine, shared, chunks
        self.reference = XlaEngine((_reference_device(),), 1, 0, 0.0, _QUICKLY)
        lane, chunk = lane_shapes(job), chunks.shapes()
        self._advance = self.reference.compile(advance, lane, (shared, chunk))
        self._evaluate = self.reference.compile(evaluate, (lane.now, lane.origin), shared)

    def _same(self, kernel: Kernel, reference: Kernel, lanes: Any, inputs: Any) -> bool:
        engine, xla = self.engine, self.reference
        tile = engine.load(take(lanes, np.arange(engine.width) * 2 // engine.width))
        pairs, placed = list({0: 0, engine.width - 1: 1}.items())[: engine.width], xla.share(inputs)
        befores = [take(lanes, [theirs * (engine.width > 1)]) for _, theirs in pairs]
        # XLA works on these while the kernel is still being made.
        pending = [reference(xla.load(before), placed) for before in befores]
        results = engine.unload(kernel(tile, inputs))
        for (ours, _), before, theirs in zip(pairs, befores, pending, strict=True):
            expected = jax.tree.leaves(xla.unload(theirs))
            starts = jax.tree.leaves(before) if isinstance(lanes, Lane) else []
            starts += [0] * (len(expected) - len(starts))
            with np.errstate(all="ignore"):
                if not all(map(_agree, jax.tree.leaves(take(results, [ours])), expected, starts)):
                    return False
        return True

    def check(self, advancing: Kernel, evaluating: Kernel) -> bool:
        chunks = [self.chunks.build(0, s) for s in _trial_segments(self.job, self.chunks.form.tail)]
        # Rounding can tip one value over a kink, such as relu's; it will not do so twice.
        for attempt in range(2):
            lanes = _trial_lanes(self.job, attempt)
            steps = (self._same(advancing, self._advance, lanes, (self.shared, c)) for c in chunks)
            if all(steps) and self._same(
                evaluating, self._evaluate, (lanes.now, lanes.origin), self.shared
            ):
                return True
        raise UnsupportedError("this program: its kernel disagreed with XLA on a trial step")


def verify(
    job: Job, engine: Engine, shared: TileInputs, chunks: Chunks, kernels: tuple[Kernel, Kernel]
) -> None:
    """Raise unless the kernels that advance and evaluate agree with XLA, or did so before."""
    on_cpu = [kernel for kernel in kernels if isinstance(kernel, CpuKernel)]
    if not (on_cpu and all(kernel.is_checked for kernel in on_cpu)):
        cached((_Trial, *kernels), (), lambda: _Trial(job, engine, shared, chunks).check(*kernels))
        for kernel in on_cpu:
            kernel.keep()
