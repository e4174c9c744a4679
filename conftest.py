"""Names that the examples in docstrings take for granted."""

import functools
import os
import tempfile

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import jaxdescent as jd
from jaxdescent.compiler import pipeline


def _by_default(call):
    @functools.wraps(call)
    def as_users_call_it(*args, **named):
        with jax.default_matmul_precision(None):
            return call(*args, **named)

    return as_users_call_it


pipeline.FAULTS_RAISE = True
matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Compiling takes most of the time, so all the processes of one test run share what XLA has made.
_compiled = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
for name, value in {
    "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", _compiled.name),
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_persistent_cache_min_entry_size_bytes": -1,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
# On a GPU, the plain JAX that tests compare with would round its matmuls to 10 bits. Our own calls
# run under the default that users get.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")
    for call in ("fit", "minimize", "sweep", "tune", "compare"):
        setattr(jd, call, _by_default(getattr(jd, call)))
else:  # most of the tests' time would go to LLVM's optimizing for XLA
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True, scope="session")
def _a_cache_of_its_own(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(jd=jd, jax=jax, jnp=jnp, np=np)
