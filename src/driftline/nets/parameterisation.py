"""A network's own convention, converted once to ``D(x, t) = c_skip · x + c_out · F(c_in · x, t_net)``."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftline.errors import InputError
from driftline.noise import Family
from driftline.schedules import Flow, Schedule
from driftline.tensors import per_sample


class Coefficients(NamedTuple):
    c_in: Tensor
    c_skip: Tensor
    c_out: Tensor
    t_net: Tensor


class Parameterisation(ABC):
    @abstractmethod
    def coefficients(self, t: Tensor) -> Coefficients:
        """The coefficients at float64 times ``(batch,)``, each of that shape."""


@dataclass(frozen=True)
class SmoothedNoise(Parameterisation):
    """The network predicts the standard noise at level ``√(t² + smoothing²)``.

    So the model is exactly that of the data blurred by ``smoothing``: it has a density and a finite drift
    at ``t = 0``, and never asks the network about a level that it was not trained on.
    """

    smoothing: float

    def coefficients(self, t: Tensor) -> Coefficients:
        level = (t.square() + self.smoothing**2).sqrt()
        return Coefficients(torch.ones_like(t), torch.ones_like(t), -t.square() / level, level)


@dataclass(frozen=True)
class Convention(Parameterisation):
    """What a network from elsewhere predicts, and on which schedule."""

    prediction: str
    schedule: Schedule

    def __post_init__(self) -> None:
        if self.prediction not in ("noise", "sample", "v", "flow"):
            raise InputError(f'prediction "{self.prediction}" is unknown; choose noise, sample, v or flow')
        if not isinstance(self.schedule, Schedule):
            raise InputError(
                f"schedule is a {type(self.schedule).__name__}; give one from dl.schedules, such as "
                "Discrete(scheduler.alphas_cumprod), Sigma() or Flow()"
            )

    def coefficients(self, t: Tensor) -> Coefficients:
        signal, one = self.schedule.signal(t), torch.ones_like(t)
        match self.prediction:
            case "noise":
                c_skip, c_out = one, -t
            case "sample":
                c_skip, c_out = 0 * one, one
            case "v":  # signal · (noise - t · data)
                c_skip, c_out = 1 / (1 + t.square()), -t / (signal * (1 + t.square()))
            case _:  # noise - data, or its opposite
                backward = isinstance(self.schedule, Flow) and self.schedule.data_at_one
                c_skip, c_out = 1 / (1 + t), (t if backward else -t) / (1 + t)
        return Coefficients(signal, c_skip, c_out, self.schedule.timestep(t))


def estimate_noise(network: nn.Module, noise: Family, x: Tensor, t: Tensor) -> Tensor:
    """The noise ``y`` in ``x``, of any family, from a network that predicts it centred and at unit size."""
    centre, spread = noise.centre_and_spread(t, x)
    return centre + per_sample(spread, x) * network(x - centre, spread)
