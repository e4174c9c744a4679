"""The one file format of results and checkpoints: safetensors, with JSON and a checksum."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxdescent.core.traced import array_digest

FORMAT, VERSION = "jaxdescent", 2
SCRATCH_PREFIX = ".jaxdescent-saving-"


def _checksum(text: str, tensors: dict[str, np.ndarray]) -> str:
    parts = [text, *(name + array_digest(tensors[name]) for name in sorted(tensors))]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _is_native(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.isbuiltin == 1


def header(path: Path) -> dict[str, Any] | None:
    """The file's JSON, unchecked; None if it is not one of ours."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        return json.loads(metadata["json"]) if metadata.get("format") == FORMAT else None
    except (SafetensorError, OSError, KeyError, ValueError):
        return None


def refuse_to_replace_others(path: Path) -> None:
    if path.exists() and not (path.is_file() and (header(path) or path.stat().st_size == 0)):
        raise FileExistsError(
            f"path {str(path)!r} exists and is not a jaxdescent file; use another"
        )


def write(path: Path, content: Any, arrays: dict[str, Any]) -> None:
    """Replace `path` in one step, or leave it as it was."""
    refuse_to_replace_others(path)
    tensors, as_bytes = {}, {}
    for name, value in arrays.items():
        array = np.asarray(value, order="C")  # safetensors would scramble any other order
        if not _is_native(array.dtype):
            as_bytes[name] = [array.dtype.name, array.shape]
            array = array.reshape(-1).view(np.uint8)
        tensors[name] = array
    text = json.dumps({"version": VERSION, "as_bytes": as_bytes, "content": content})
    metadata = {"format": FORMAT, "json": text, "sha256": _checksum(text, tensors)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(f"-{path.name}", SCRATCH_PREFIX, path.parent) as folder:
            scratch = Path(folder, "part")
            scratch.touch()
            usual_mode = scratch.stat().st_mode  # safetensors makes its files private
            save_file(tensors, scratch, metadata)
            scratch.chmod(usual_mode)
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    except (SafetensorError, OSError) as error:
        raise OSError(
            f"could not save {str(path)!r} ({error}); what was saved there before is intact. "
            "Free some disk space, or choose another place"
        ) from error


def read(path: Path) -> tuple[int, Any, dict[str, np.ndarray]]:
    """The format version, the content and the arrays."""
    if not path.is_file():
        raise FileNotFoundError(
            f"path {str(path)!r} is not a file; give the path that was saved to"
        )
    damaged = f"{str(path)!r} is damaged or is not a jaxdescent file"
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(damaged)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise ValueError(f"{damaged}: {error}") from error
    text = metadata.get("json", "")
    if metadata.get("sha256") != _checksum(text, tensors):
        raise ValueError(f"{damaged}: its checksum does not match")
    document = json.loads(text)
    if document["version"] > VERSION:
        raise ValueError(
            f"{str(path)!r} has format version {document['version']}, but this release reads up "
            f"to version {VERSION}; upgrade jaxdescent"
        )
    for name, (dtype, shape) in document["as_bytes"].items():
        tensors[name] = tensors[name].view(jnp.dtype(dtype)).reshape(shape)
    return document["version"], document["content"], tensors


def numbered(prefix: str, leaves: list[Any]) -> dict[str, Any]:
    return {f"{prefix}/{number}": leaf for number, leaf in enumerate(leaves)}


def in_order(prefix: str, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The inverse of `numbered`."""
    count = sum(name.rpartition("/")[0] == prefix for name in arrays)
    return [arrays[f"{prefix}/{number}"] for number in range(count)]
