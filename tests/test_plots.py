import numpy as np
import pytest
from matplotlib import pyplot as plt

import jaxdescent as jd
from jaxdescent.results.plot_curves import smoothed
from tests.common import descend, distance, q, sweep_q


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


@pytest.fixture(scope="module")
def noisy():
    grid = {"batch_size": [1, 2], "b1": [0.5, 0.9]}
    call = {"steps": 200, "seeds": 3, "validation": np.ones(2), "eval_every": 50, "grid": grid}
    return jd.sweep(distance, 9.0, np.arange(4.0), learning_rates=np.logspace(-9, 3, 13), **call)


def test_rates_has_a_line_for_each_value_names_its_slice_and_is_cropped(noisy, ax):
    noisy.plot(ax=ax)
    lines = ax.get_legend_handles_labels()[0]
    assert [line.get_label() for line in lines] == ["batch_size=1", "batch_size=2"]
    assert ax.get_title() == f"at b1={noisy.best.settings['b1']}" and ax.get_xlim()[0] > 1e-5
    means = noisy.validation_loss[
        noisy.learning_rates >= lines[1].get_xdata()[0], 1, noisy.best_index[2]
    ]
    np.testing.assert_allclose(lines[1].get_ydata()[:3], means.mean(axis=1)[:3], rtol=1e-5)


def test_curves_are_means_with_a_band_over_seeds(noisy, ax):
    noisy.plot("curves", by="batch_size", score="validation_loss", ax=ax)
    run = noisy.best_by("batch_size")[1]
    row = noisy.learning_rates.tolist().index(run.learning_rate)
    seeds = noisy.history.validation_loss[row, 0, noisy.grid["b1"].index(run.settings["b1"])]
    np.testing.assert_allclose(ax.lines[0].get_ydata()[1:], seeds.mean(axis=0), rtol=1e-5)
    edge = ax.collections[0].get_paths()[0].vertices
    assert edge[edge[:, 0] == 200, 1].max() == pytest.approx(seeds[:, -1].max())


def test_smoothing_takes_out_noise_and_leaves_a_line():
    line = np.arange(100.0)
    np.testing.assert_allclose(smoothed(line + (-1) ** line, 9)[20:-5], line[20:-5], atol=0.12)


def test_settings_has_a_panel_for_each_and_a_heatmap_resolves_the_best(noisy, ax):
    assert [panel.get_xlabel() for panel in noisy.plot("settings")] == [
        "learning rate",
        "batch_size",
        "b1",
    ]
    mesh = noisy.plot("heatmap", by="b1", ax=ax).collections[0]
    assert "batch_size=" in ax.get_title()
    assert (
        mesh.norm(np.ma.median(mesh.get_array())) > 0.3 and mesh.norm(mesh.get_array().min()) == 0
    )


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
