"""Figures of a flow. Each draws on the axes that it is given, or on a new figure, and returns them."""

from driftline.plots.errors import comparison, curvature, solvers
from driftline.plots.line import families, trajectories
from driftline.plots.plane import animation, field, particles, voronoi

__all__ = [
    "animation",
    "comparison",
    "curvature",
    "families",
    "field",
    "particles",
    "solvers",
    "trajectories",
    "voronoi",
]
