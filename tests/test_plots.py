import numpy as np
import pytest
from matplotlib import pyplot as plt

import jaxdescent as jd
from tests.common import descend, q, sweep_q


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def test_rates_shows_the_scores_and_marks_divergence(ax):
    result = sweep_q([0.5, 9, 0.1], steps=3)
    assert result.plot(ax=ax) is ax and ax.get_xscale() == "log"
    np.testing.assert_allclose(
        ax.lines[0].get_xydata(), [[0.1, 0.729**2 / 2], [0.5, 0.125**2 / 2], [9, np.nan]], rtol=1e-5
    )
    assert ax.collections[-1].get_offsets()[:, 0].tolist() == [9] and ax.get_xlim()[1] > 9


def test_curves_has_a_colour_for_each_rate(ax):
    sweep_q([0.1, 0.5, 1.5], steps=3).plot("curves", ax=ax)
    assert len({line.get_color() for line in ax.lines}) == 3


def test_heatmap(ax):
    result = jd.sweep(
        q,
        1.0,
        optimizer="momentum",
        learning_rates=[0.1, 0.01],
        grid={"momentum": [0.1, 0.5, 0.9]},
        steps=3,
    )
    result.plot("heatmap", ax=ax)
    np.testing.assert_allclose(ax.collections[0].get_array(), result.loss[::-1, :, 0].T)


def test_paths_lie_on_the_loss(ax, tmp_path):
    run = descend(steps=2, record_params=True)
    run.plot("path", ax=ax)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[1, 0.5], [0.5, 0.125], [0.25, 0.03125]])

    def bowl(p):
        return q(p["a"]) + 2 * q(p["b"])

    descend(bowl, {"a": 1.0, "b": 2.0}, 0.25, steps=1, record_params=True).save(tmp_path / "run")
    other = jd.load(tmp_path / "run").plot("path", f=bowl)
    np.testing.assert_allclose(other.lines[0].get_xydata(), [[1, 2], [0.75, 1]])
    with pytest.raises(ValueError, match="record_params=True"):
        descend(steps=2).plot("path")


def test_a_label_stays_text(ax):
    descend(steps=2).plot(ax=ax, label=r"_cost in $\nonsense{ $")
    assert "_cost in" in ax.get_legend().get_texts()[0].get_text()
