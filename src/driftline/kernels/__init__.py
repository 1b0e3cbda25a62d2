"""Posterior sums over a finite set of points under Gaussian noise. None holds a batch-by-data matrix."""

from driftline.kernels.choice import posterior
from driftline.kernels.points import PointSet, Posterior

__all__ = ["PointSet", "Posterior", "posterior"]
