"""Posterior sums over a finite set of points. None holds a batch-by-data matrix."""

from driftline.kernels.choice import posterior
from driftline.kernels.general import expectation
from driftline.kernels.points import PointSet, Posterior

__all__ = ["PointSet", "Posterior", "expectation", "posterior"]
