"""Finds the work that a call can build on, in what it resumes or in its checkpoint folder."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from jaxdescent.results.loading import read_result
from jaxdescent.results.run import Run
from jaxdescent.results.sweep import Sweep
from jaxdescent.runtime.checkpoint import Checkpoint, calls_in, read_progress
from jaxdescent.runtime.identity import OtherCallError, job_key
from jaxdescent.runtime.progress import SWEEP, Progress
from jaxdescent.trace.job import Job


def round_of(name: str) -> str:
    """From the name of its checkpoint, which begins with that of the search."""
    return name.rpartition("-")[2]


def _progress_in(resume: Any) -> list[Progress]:
    if isinstance(resume, str | os.PathLike):
        path = Path(resume).expanduser()
        if not path.is_dir():
            return _progress_in(read_result(path)[0])
        files = [file for file, call in calls_in(path, SWEEP).items() if "key" in call]
        if not files:
            raise ValueError(
                f"resume is {str(path)!r}, which holds no checkpoint of a fit or a sweep that can "
                "be extended; pass it as checkpoint= to the call that made it"
            )
        return list(map(read_progress, files))
    if not isinstance(resume, Run | Sweep):
        raise TypeError(
            f"resume is a {type(resume).__name__}; give a Run, a Sweep, or the path of a saved one "
            "or of a checkpoint folder"
        )
    if not resume.progress:
        raise ValueError(
            "resume holds no record to go on from. For one run of a sweep, resume the sweep itself "
            "with just that rate. Results of several hosts, of a JAX transformation and of format "
            "version 1 have none"
        )
    return list(resume.progress)


def read_resume(resume: Any, is_search: bool = False) -> list[Progress]:
    found = [] if resume is None else _progress_in(resume)
    if found and is_search == (found[0].call.get("round", SWEEP) == SWEEP):
        maker = "jd.fit or jd.sweep" if is_search else "jd.tune"
        raise ValueError(
            f"resume was made by {maker}, and this call has no record of that kind to go on from; "
            f"pass it to {maker}, or leave it out"
        )
    return found


def keys_of(jobs: list[Job]) -> list[str]:
    """Values such as lambdas all read alike, so equal keys are numbered."""
    seen: Counter[str] = Counter()
    keys = []
    for key in (job_key(job.objective.axes, job.fixed_rate, job.folds) for job in jobs):
        keys.append(f"{key} {seen[key]}")
        seen[key] += 1
    return keys


def checkpoints_for(
    folder: Path, name: str, keys: list[str], settings: str, began_as: int
) -> list[Checkpoint]:
    """Each job keeps the file that it had, wherever it now stands among the others."""
    may_grow = name == SWEEP and began_as > 1
    saved = calls_in(folder, name) if may_grow else {}
    files = {call["key"]: file for file, call in saved.items()}
    if not files.keys() <= set(keys):
        raise OtherCallError(f"checkpoint {str(folder)!r}", ["grid, trials or settings"])
    numbered = (Checkpoint.file(folder, f"{name}-{n}" if n else name) for n in range(2 * len(keys)))
    unused = (file for file in numbered if file not in saved)
    return [
        Checkpoint(files.get(key) or next(unused), settings, began_as, may_grow) for key in keys
    ]
