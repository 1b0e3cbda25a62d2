"""Noise families: the law of ``y`` in ``x = z + y`` at each time."""

from driftline.noise.family import Family, LocationScale, ScaleFamily
from driftline.noise.standard import Gaussian, Laplace, StudentT, Uniform

__all__ = ["Family", "Gaussian", "Laplace", "LocationScale", "ScaleFamily", "StudentT", "Uniform"]
