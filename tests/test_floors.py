"""Imports point down the floors, and never into JAX's private modules."""

import re

from tests.common import ROOT

FLOORS = ["methods", "lane", "engines", "driver", "results", "api", "problems"]


def test_imports_point_down():
    for height, floor in enumerate(FLOORS):
        sources = "".join(path.read_text() for path in (ROOT / "jaxdescent" / floor).rglob("*.py"))
        imported = set(re.findall(r"(?:from|import) jaxdescent\.(\w+)", sources))
        assert sources and imported <= set(FLOORS[: height + 1]), floor
        assert "jax._src" not in sources
