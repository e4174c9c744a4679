"""Kernels that have passed their check, kept on disk for later processes.

The cache only saves time: a file that cannot be read or written is simply done without.
"""

import functools
import hashlib
import os
import pickle
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import llvmlite

MOST_BYTES = 2**27
_CHECKSUM = hashlib.sha256().digest_size


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxdescent"


@functools.cache
def _makers() -> bytes:
    """Our own source, since it changes between releases too, and the libraries' versions."""
    versions = f"{jax.__version__} {jaxlib.__version__} {llvmlite.__version__}".encode()
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join([versions, *map(Path.read_bytes, files)])).digest()


def name_of(key: str) -> str:
    return f"{hashlib.sha256(_makers() + key.encode()).hexdigest()}.kernel"


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _is_private(folder: Path) -> bool:
    """The files are code, so nobody else may be able to write them."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def read(name: str) -> Any:
    with suppress(OSError, RuntimeError):  # the second, if there is no home
        whole = (path := _folder() / name).read_bytes()
        if _is_private(path.parent) and whole[:_CHECKSUM] == _checksum(name, whole[_CHECKSUM:]):
            with suppress(OSError):
                os.utime(path)
            return pickle.loads(whole[_CHECKSUM:])
    return None


def write(name: str, entry: Any) -> None:
    """In one step, so that other processes see all of it or nothing. The oldest make room."""
    contents = pickle.dumps(entry)
    with suppress(OSError, RuntimeError):
        (folder := _folder()).mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            return
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".kernel", delete=False) as file:
            file.write(_checksum(name, contents) + contents)
        os.replace(file.name, folder / name)
        total = 0
        for path in sorted(folder.glob("*.kernel"), key=os.path.getmtime, reverse=True):
            if (total := total + path.stat().st_size) > MOST_BYTES:
                path.unlink()
