import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread
from oracles import P

import driftline as dl
from driftline.cli.main import run

matplotlib.use("agg")


def test_one_command_redraws_every_figure(tmp_path):
    assert run(["plot", "all", "-o", str(tmp_path)]) == 0
    figures = list(tmp_path.iterdir())
    assert len(figures) == 9
    assert all(imread(path)[..., :3].std() > 0.05 for path in figures)


def test_tangents_point_at_the_denoiser():
    ax = Figure().subplots()
    assert dl.plots.trajectories(ax=ax, t_max=3) is ax
    tangents = [line.get_ydata() for line in ax.lines if line.get_linestyle() == "--"]
    assert len(tangents) == 4
    assert all(foot == pytest.approx(np.tanh(top / 9)) for top, foot in tangents)


def test_a_fitted_model_is_drawn_on_the_users_axes(fitted):
    ax, other, line = Figure().subplots(1, 3)
    arrows = dl.plots.field(fitted, 0.5, ax=ax).collections[-1]
    expected = -fitted.drift(torch.tensor(arrows.XY), 0.5)
    np.testing.assert_allclose(np.c_[arrows.U, arrows.V], expected, atol=1e-4)
    assert dl.plots.curvature(fitted, ax=other).lines[0].get_ydata().min() > 0
    assert len(dl.plots.trajectories(dl.fit(torch.randn(99, 1), steps=5), ax=line).lines) == 25


def test_the_wrong_model_is_named(fitted):
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        dl.plots.trajectories(dl.Empirical(P))
    with pytest.raises(ValueError, match="Empirical"):
        dl.plots.voronoi(fitted)
