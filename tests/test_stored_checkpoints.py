"""Checkpoints that release 0.1.0 wrote. They are never made again: every release resumes them."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxdescent as jd
from tests.common import ROOT, cpu_only
from tests.stored_calls import CALLS

STORED = ROOT / "tests" / "format-1" / "checkpoints"
RESULTS = json.loads((STORED / "results.json").read_text())  # of the unbroken runs
pytestmark = [
    cpu_only,
    pytest.mark.skipif(jax.__version__ != "0.10.2", reason="another JAX traces other programs"),
]


@pytest.mark.parametrize("stage", ["half", "finished"])
@pytest.mark.parametrize("name", CALLS)
def test_a_checkpoint_of_format_version_1_resumes(name, stage, tmp_path):
    folder = shutil.copytree(STORED / f"{name}-{stage}", tmp_path / "folder")
    result, expected = CALLS[name](checkpoint=folder), RESULTS[name]
    run = result if isinstance(result, jd.Run) else result.best
    rates = getattr(result, "learning_rates", run.learning_rate)
    np.testing.assert_allclose(np.ravel(rates), expected["rates"])
    np.testing.assert_allclose(np.ravel(result.loss), expected["loss"], rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(np.ravel(run.params), expected["params"], rtol=1e-3, atol=1e-5)
    assert np.ravel(result.steps).tolist() == expected["steps"]
