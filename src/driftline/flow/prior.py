"""The law from which sampling starts, and its map to standard noise."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from driftline.errors import InputError
from driftline.flow.method import Method
from driftline.models.base import Model
from driftline.moments import Moments
from driftline.noise.standard import is_gaussian
from driftline.random import standard_noise
from driftline.solvers.table import Table
from driftline.tensors import flat


@dataclass(frozen=True)
class Prior:
    """The model's noise at time ``t`` about the data's mean; Gaussian noise takes the data's covariance too.

    Points are float64 ``(batch, *event)``.
    """

    model: Model
    t: float

    @classmethod
    def of(cls, method: Method, *, rising: bool, to_zero: bool = True) -> tuple[Self, Method]:
        """The prior at the top of the caller's own times, if there are any, and the method with 0 added to them."""
        if not isinstance(times := method.grid, Tensor):
            return cls(method.model, method.model.scales.t_max), method
        if rising and isinstance(method.solver, Table):
            raise InputError("a calibrated solver runs only from noise to data; leave it out here")
        if bool(times[0] < times[-1]) != rising:
            raise InputError(
                f"grid runs the wrong way, since this call's times {'rise' if rising else 'fall'}; reverse it"
            )
        if to_zero:
            times = torch.cat([times[times > 0], times.new_zeros(1)]).sort(descending=not rising).values
        return cls(method.model, float(times.max())), replace(method, grid=times)

    @property
    def time(self) -> Tensor:
        return torch.tensor(self.t, dtype=torch.float64, device=self.model.device)

    def points(self, latent: Tensor) -> Tensor:
        if is_gaussian(self.model.noise):
            return self._mean + self._moments.stretch(flat(latent), self.t, 0.5).reshape(latent.shape)
        return self._mean + self.model.noise.at(latent, self.time.expand(len(latent)))

    def latent(self, x: Tensor) -> Tensor:
        if is_gaussian(self.model.noise):
            return self._moments.stretch(flat(x - self._mean), self.t, -0.5).reshape(x.shape)
        return self.model.noise.standard(x - self._mean, self.time.expand(len(x)))

    def log_density(self, x: Tensor) -> Tensor:
        noise, time = self.model.noise, self.time.expand(len(x))
        if is_gaussian(noise):
            standard = noise.log_density(self.latent(x), torch.ones_like(time))
            return standard - self._moments.log_determinant(self.t) / 2
        # Near a cusp of the noise the prior is off by coarse / t, so an exact model gives its own.
        return self.model.log_density(x, time) if self.model.exact else noise.log_density(x - self._mean, time)

    @property
    def _moments(self) -> Moments:
        return self.model.prior_moments(self.t)

    @property
    def _mean(self) -> Tensor:
        return self._moments.mean.reshape(self.model.event_shape)


def prior_points(model: Model, seed: int, rows: slice, t: float) -> Tensor:
    """Where these samples start, at time ``t``."""
    return Prior(model, t).points(standard_noise(model.noise, seed, rows, model.event_shape).to(model.device))
