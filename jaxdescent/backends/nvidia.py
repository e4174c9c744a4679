"""Compiles and launches CUDA C, through NVIDIA's `cuda-bindings`."""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdescent.compiler.cuda import CudaSource
from jaxdescent.core.errors import UnsupportedError

# (execution context, lanes, the workspace and then each parameter as JAX's buffers)
Launch = Callable[[Any, int, Sequence[Any]], None]


class Binary(NamedTuple):
    cubin: bytes
    registers: int
    spilled_bytes: int


@functools.cache
def _bindings() -> Any:
    try:
        from cuda import pathfinder
        from cuda.bindings import driver, nvrtc
    except ImportError:
        raise UnsupportedError("on a GPU without jaxdescent's `cuda` extra") from None
    # Once JAX has started, NVRTC 13.0 does not find this library of its own unless it is loaded.
    folder = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or "").parent
    for builtins in folder.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return driver, nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA call failed: {status!r}")
    return values[0] if values else None


def compile_cuda(source: CudaSource, capability: str, *flags: str) -> Binary:
    """`capability` is as JAX gives it, such as "9.0". No GPU is needed.

    NVRTC's cache keeps no log, so pass "--no-cache" to be told of registers and spills.
    """
    nvrtc = _bindings()[1]
    architecture = f"--gpu-architecture=sm_{capability.replace('.', '')}"
    flags += (architecture, "--ftz=true", "--ptxas-options=-v", "-w")
    options = [flag.encode() for flag in flags]
    program = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if int(failed):
            raise UnsupportedError(f"this program: NVRTC said {log.decode()[:500]}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers, spills = (
        re.findall(p, log) for p in (rb"Used (\d+) registers", rb"(\d+) bytes spill")
    )
    return Binary(bytes(cubin), sum(map(int, registers)), sum(map(int, spills)))


def load(source: CudaSource, devices: Sequence[Any]) -> Launch:
    """The kernel belongs to no context, so a launch takes the one of JAX's stream."""
    driver = _bindings()[0]
    cubin = compile_cuda(source, devices[0].compute_capability).cubin
    _checked(driver.cuInit(0))
    library = _checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
    kernel = _checked(driver.cuLibraryGetKernel(library, b"kernel"))
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    for device in devices:
        handle = _checked(driver.cuDeviceGet(device.local_hardware_id))
        _checked(driver.cuKernelSetAttribute(attribute, source.shared_bytes, kernel, handle))

    def launch(context: Any, lanes: int, buffers: Sequence[Any]) -> None:
        addresses = [buffer.__cuda_array_interface__["data"][0] for buffer in buffers]
        values = np.array([lanes, *addresses], np.uint64)
        places = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
        blocks, threads = source.launch_shape(lanes)
        shape = blocks, 1, 1, threads, 1, 1, source.shared_bytes
        _checked(driver.cuLaunchKernel(kernel, *shape, context.stream, places.ctypes.data, 0))

    return launch
