"""The exact model of a finite set of points."""

from dataclasses import replace
from functools import cached_property
from typing import Self

from torch import Tensor

from driftline.data.schema import rows_and_schema
from driftline.errors import InputError
from driftline.kernels import PointSet, posterior
from driftline.models.base import Model
from driftline.moments import Moments, weighted_mean
from driftline.noise import Family, Gaussian
from driftline.scales import Scales, spacing
from driftline.storage import State
from driftline.tensors import Points, as_weights, flat, is_tracked, result_dtype


class Empirical(Model):
    r"""The closed-form denoiser of a data set, :math:`D \propto \sum_i \pi_i \tau(x - z_i, t) z_i`.

    It can only reproduce its data. It keeps ``data`` without copying, so leave that unchanged afterwards.

    Args:
        data: ``(count, *event)``, or a numeric data frame.
        weights: ``(count,)``, in any scale; equal by default.
    """

    singular = True

    def __init__(self, data: Points, weights: Points | None = None, noise: Family = Model.noise) -> None:
        if not isinstance(noise, Gaussian):
            raise InputError(f"noise is {noise!r}; Empirical takes driftline.noise.Gaussian()")
        self.data, self.schema = rows_and_schema(data)
        self.weights = None if weights is None else as_weights(weights, self.data)
        self.noise, self.event_shape = noise, tuple(self.data.shape[1:])
        self.dtype, self.device = result_dtype(self.data), self.data.device

        points, shares = flat(self.data), None
        if self.weights is not None:
            held = slice(None) if self.weights.all() else self.weights > 0
            points, shares = points[held], self.weights[held] / self.weights.sum()
        self._set = PointSet(points, shares)

    @property
    def moments(self) -> Moments:
        points, weights = self._set.points, self._set.weights
        if is_tracked(points) or (weights is not None and is_tracked(weights)):
            return replace(self._moments, mean=weighted_mean(points, weights))
        return self._moments

    @cached_property
    def _moments(self) -> Moments:
        return Moments.of_points(self._set.points, self._set.weights)

    @cached_property
    def scales(self) -> Scales:
        fine = spacing(self._set.points.detach()) / 4
        return Scales.of(fine=fine, coarse=self._moments.widest, radius=self._set.layout.radius)

    def _denoise(self, x: Tensor, t: Tensor) -> Tensor:
        return posterior(self._set, flat(x), t).mean.reshape(x.shape)

    def _log_density(self, x: Tensor, t: Tensor) -> Tensor:
        self._require_noise(t, "density")
        sums = posterior(self._set, flat(x), t)
        return sums.log_mass + Gaussian.log_density_at(sums.offset, t, flat(x).shape[1])

    def _state(self) -> State:
        weights = {} if self.weights is None else {"weights": self.weights}
        return State({"kind": "empirical", "noise": "gaussian"}, {"data": self.data} | weights)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        return cls(state.tensors["data"], state.tensors.get("weights"))
