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
# On a GPU, float32 matmuls would otherwise be rounded to 10 bits.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(jd=jd, jax=jax, jnp=jnp, np=np)
