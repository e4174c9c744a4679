"""Keeps a loader's batches, so that later runs get the very ones that the first runs got."""

import array
import itertools
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import IO

import xxhash
from tqdm import tqdm

from jaxdescent.core.state import Leaves
from jaxdescent.trace.batches import copied, nbytes

MEMORY_BYTES = 2**28  # the rest go to a temporary file


def refuse_if_no_room(needed: int) -> None:
    folder = tempfile.gettempdir()
    if needed > MEMORY_BYTES + (room := shutil.disk_usage(folder).free // 2):
        size, limit = (tqdm.format_sizeof(n, "B") for n in (needed, room))
        raise MemoryError(
            f"data does not repeat its batches, so {size} of them must be kept for all the runs to "
            f"see the same, but {folder} can spare {limit}; pass a function that gives them in the "
            "same order each time, or set TMPDIR"
        )


class Tape:
    """Each iteration begins at the first batch. It keeps at most `length` of an endless stream."""

    def __init__(self, live: Iterator[Leaves], length: int):
        self._live, self._length, self._bytes = live, length, 0
        self._kept: list[Leaves | int] = []  # a batch, or where the file has it

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _keep(self, batch: Leaves) -> None:
        self._bytes += nbytes(batch)
        if self._bytes <= MEMORY_BYTES:
            self._kept.append(copied(batch))
        else:
            self._kept.append(self._file.seek(0, 2))
            pickle.dump(batch, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[Leaves]:
        for number in itertools.count():
            if number >= len(self._kept):
                batch = next(self._live)
                if number < self._length:
                    self._keep(batch)
            elif isinstance(kept := self._kept[number], int):
                self._file.seek(kept)
                batch = pickle.load(self._file)
            else:
                batch = kept
            yield batch


class Repeating:
    """Stands in for a tape where a loader gives its batches again, and keeps only their digests."""

    def __init__(self, from_the_start: Callable[[], Iterator[Leaves]]):
        self._from_the_start, self._digests = from_the_start, array.array("Q")

    def __iter__(self) -> Iterator[Leaves]:
        for number, batch in enumerate(self._from_the_start()):
            digest = xxhash.xxh3_64_intdigest(b"".join(leaf.tobytes() for leaf in batch))
            if number == len(self._digests):
                self._digests.append(digest)
            elif digest != self._digests[number]:
                raise ValueError(
                    f"data began as it had before, but batch {number + 1:,} is not the one that "
                    "earlier runs had, so they could not be compared; pass a function that gives "
                    "the same batches each time, or one that is shuffled anew from the first"
                )
            yield batch
