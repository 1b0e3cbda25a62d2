"""Noise families: the law of ``y`` in ``x = z + y`` at each time."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import Tensor

from driftline.tensors import flat, per_sample


class Family(ABC):
    """A sampler, a log density and a drift. Points are ``(batch, *event)``, times ``(batch,)``."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> npt.NDArray[np.float64]:
        """Standard noise, which is the noise at ``t = 1``."""

    @abstractmethod
    def log_density(self, y: Tensor, t: Tensor) -> Tensor:
        r""":math:`\log \tau(y, t)`, one value per row."""

    def drift(self, y: Tensor, t: Tensor) -> Tensor:
        """The velocity that carries the noise from time to time; ``y / t`` for any scale family."""
        return y / per_sample(t, y)


@dataclass(frozen=True)
class Gaussian(Family):
    """Independent normal noise whose standard deviation is ``t``."""

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> npt.NDArray[np.float64]:
        return rng.standard_normal(shape)

    def log_density(self, y: Tensor, t: Tensor) -> Tensor:
        return self.log_density_at(flat(y).square().sum(1), t, flat(y).shape[1])

    @staticmethod
    def log_density_at(squared_norm: Tensor, t: Tensor, dimension: int) -> Tensor:
        return -0.5 * squared_norm / t.square() - dimension * (t.log() + 0.5 * math.log(2 * math.pi))
