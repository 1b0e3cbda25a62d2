"""Noisy training examples, and the loss on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from driftline.errors import InputError
from driftline.nets.parameterisation import estimate_noise
from driftline.noise import Family
from driftline.tensors import flat, is_finite, per_sample


class Examples(NamedTuple):
    x: Tensor
    t: Tensor
    y: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Rows:
    """Standardised data, each value a cell with a middle and a length (see ``ColumnTransform``)."""

    middles: Tensor
    lengths: Tensor | None
    generator: torch.Generator

    def clean(self, index: Tensor | slice) -> Tensor:
        """These rows, each value drawn uniformly from its cell."""
        middles = self.middles[index]
        if self.lengths is None:
            return middles
        offsets = torch.empty_like(middles).uniform_(-0.5, 0.5, generator=self.generator)
        return middles.addcmul(self.lengths[index], offsets)


@dataclass(frozen=True)
class Objective:
    """A weighted squared error, of the denoiser against ``z`` or of the drift against ``w(y, t)``.

    Attributes:
        times: The quantile function of ``t``.
        weighting: A function of ``t``. By default each time's loss is about 1 (Karras et al. 2022).
    """

    noise: Family
    on_drift: bool
    times: Callable[[Tensor], Tensor]
    weighting: Callable[[Tensor], Tensor] | None
    smoothing: float
    event_shape: tuple[int, ...]
    rng: np.random.Generator

    def examples(self, clean: Tensor) -> Examples:
        """Two examples for each row, with opposite noise if the family is symmetric.

        At low levels most of a gradient is noise that the opposite example cancels.
        """
        shape = (len(clean), *self.event_shape)
        first = self.noise.sample(self.rng, shape)
        u = torch.from_numpy(
            np.concatenate([first, -first if self.noise.symmetric else self.noise.sample(self.rng, shape)])
        )
        quantiles = torch.from_numpy(self.rng.uniform(1e-9, 1 - 1e-9, len(clean))).to(clean.device)
        t = _checked(self.times(quantiles), quantiles, "times")
        t = (t.square() + self.smoothing**2).sqrt().to(clean).repeat(2)
        y = self.noise.at(u.to(clean), t)
        weights = self._even_weights(t, y) if self.weighting is None else _checked(self.weighting(t), t, "weighting")
        return Examples(clean.repeat(2, 1).reshape(y.shape) + y, t, y, weights)

    def losses(self, network: nn.Module, examples: Examples) -> Tensor:
        x, t, y, weights = examples
        return self._error(estimate_noise(network, self.noise, x, t), y, t) * weights

    def _error(self, estimate: Tensor, y: Tensor, t: Tensor) -> Tensor:
        # The denoiser is x less the estimate, so its error is the estimate's.
        error = self.noise.drift(estimate, t) - self.noise.drift(y, t) if self.on_drift else estimate - y
        return flat(error).square().mean(1)

    def _even_weights(self, t: Tensor, like: Tensor) -> Tensor:
        centre, spread = self.noise.centre_and_spread(t, like)
        centre = centre.expand_as(like)
        return (1 + spread.square()) / self._error(centre + per_sample(spread, like), centre, t).clamp(min=1e-30)


def _checked(values: object, like: Tensor, name: str) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != like.shape or not is_finite(values) or (values < 0).any():
        raise InputError(f"{name} must give a tensor shaped like its argument, of finite values that are 0 or more")
    return values
