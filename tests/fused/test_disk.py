"""Checked kernels are kept on disk, and no state of that cache can harm a call."""

import os

import jax
import numpy as np
import pytest

import jaxdescent as jd
from jaxdescent.backends import cpu, disk
from jaxdescent.compiler import vector_math
from jaxdescent.trace.cache import PROGRAMS
from tests.common import cpu_only, output_of, q, start_python

pytestmark = cpu_only
SCRIPT = """
import sys, jax, jaxdescent as jd
from jaxdescent.backends import cpu
if sys.argv[1] == "kept":
    cpu.compile_packs = None
f = lambda w, key: (w - 0 * jax.random.normal(key)) ** 2 / 2
print(jd.minimize(f, 1.0, optimizer="sgd", learning_rate=0.5, steps=2, engine="fused").loss)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jaxdescent"


def in_a_new_process(f=q, engine="fused"):
    PROGRAMS.clear()
    rates = np.full(16, 0.5)
    return jd.sweep(f, 1.0, optimizer="sgd", learning_rates=rates, steps=2, engine=engine)


def test_processes_share_kernels(folder):
    racing = [start_python(SCRIPT, "new") for _ in range(2)]
    results = [*map(output_of, racing), output_of(start_python(SCRIPT, "kept"))]
    assert list(map(float, results)) == [1 / 32] * 3 and len(list(folder.iterdir())) == 2


def test_another_loss_gets_another_kernel(folder):
    in_a_new_process()
    assert in_a_new_process(lambda w: w**2 / 4).best.params == 0.75**2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[100:]])
def test_a_damaged_file_is_replaced(damage, folder, monkeypatch):
    in_a_new_process()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert in_a_new_process().best.loss == 1 / 32
    monkeypatch.setattr(cpu, "compile_packs", None)
    assert in_a_new_process().best.loss == 1 / 32


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.touch()
    assert in_a_new_process().best.loss == 1 / 32


def test_files_that_others_could_write_are_not_run(folder):
    in_a_new_process()
    name = next(folder.iterdir()).name
    assert disk.read(name)
    folder.chmod(0o777)
    assert disk.read(name) is None


def test_a_kernel_that_fails_its_check_is_not_kept(folder, monkeypatch):
    monkeypatch.setitem(vector_math.EXPANSIONS, "cosine", lambda x: x)
    assert in_a_new_process(jax.numpy.sin, "auto").engine == "xla" and not folder.exists()
    PROGRAMS.clear()


def test_the_files_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 2500)
    for age, name in enumerate("ab"):
        disk.write(f"{name}.kernel", bytes(1000))
        os.utime(folder / f"{name}.kernel", (age, age))
    disk.read("a.kernel")
    disk.write("c.kernel", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c"]
