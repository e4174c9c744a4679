"""Names that the examples in docstrings take for granted."""

import functools
import os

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
