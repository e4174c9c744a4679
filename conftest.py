"""Names that the examples in docstrings take for granted."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import jaxdescent as jd

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# On a GPU, the plain JAX that tests compare with would otherwise round its matmuls to 10 bits.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(jd=jd, jax=jax, jnp=jnp, np=np)
