"""The model that ``fit`` returns."""

import math
from typing import Self

from torch import Tensor, nn

from driftline.data.transform import Cells, ColumnTransform
from driftline.errors import InputError, positive_number
from driftline.models.trained import Space, Trained
from driftline.nets.base import Network
from driftline.nets.catalog import build_network
from driftline.nets.mlp import MLP
from driftline.nets.parameterisation import estimate_noise
from driftline.noise import Family
from driftline.noise.standard import is_gaussian, require_gaussian
from driftline.storage import State
from driftline.tensors import per_sample


class Fitted(Trained):
    """A network in a standardised working space, and the way back to the user's units.

    The network predicts the noise at level ``√(t² + smoothing²)``. So the model is exactly that of the data blurred
    by ``smoothing``: it has a density and a finite drift at ``t = 0``, and never asks the network about a level
    that it was not trained on.
    """

    transform: ColumnTransform

    def __init__(self, network: Network, smoothing: float, noise: Family, space: Space) -> None:
        super().__init__(network, space)
        self.smoothing, self.noise = smoothing, noise

    def drift_and_divergence(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor] | None:
        every_axis = len(self.moments.variances) == len(self.moments.mean)
        if not (is_gaussian(self.noise) and every_axis and isinstance(self.network, MLP)):
            return None
        level = self._level(x, t)
        noise, trace = self.network.with_divergence(x, level, self._label)
        return per_sample(t / level, x) * noise, (t / level).to(x.dtype) * trace

    def cells(self, data: Tensor) -> Cells:
        middles, lengths, log_volume = super().cells(data)
        # The network keeps a constant column as a thin Gaussian, whose density is no part of the data's.
        constants = int((self.transform.scale == 0).sum())
        thin = math.log(self.smoothing * math.sqrt(2 * math.pi))
        if constants and not is_gaussian(self.noise):
            thin = math.nan
        return Cells(middles, lengths, log_volume + constants * thin)

    def _denoise(self, x: Tensor, t: Tensor) -> Tensor:
        if not self.noise.affine:
            raise InputError("this noise's drift is not affine, so the network learnt no denoiser; use drift")
        level = self._level(x, t)
        return x - per_sample(t / level, x) ** 2 * self._noise_in(x, level)

    def _drift(self, x: Tensor, t: Tensor) -> Tensor:
        level = self._level(x, t)
        if is_gaussian(self.noise):
            return per_sample(t / level, x) * self.network(x, level, self._label)
        return per_sample(t / level, x) * self.noise.drift(self._noise_in(x, level), level)

    def _score(self, x: Tensor, t: Tensor) -> Tensor:
        require_gaussian(self.noise, "the score from a network")
        level = self._level(x, t)
        return -self.network(x, level, self._label) / per_sample(level, x)

    def _noise_in(self, x: Tensor, level: Tensor) -> Tensor:
        return estimate_noise(self.network, self.noise, x, level, self._label)

    def _level(self, x: Tensor, t: Tensor) -> Tensor:
        return (t.square() + self.smoothing**2).sqrt().to(x.dtype)

    def _state(self) -> State:
        return self._shared_state({"kind": "fitted", "smoothing": self.smoothing}, network=self.network.state_dict())

    @classmethod
    def _from_state(cls, state: State, noise: Family, module: nn.Module | None) -> Self:
        settings, space = state.settings, Space.of(state)
        network = build_network(settings["network"], space.moments, module=module)
        network.load_state_dict(state.group("network"))
        model = cls(network, positive_number(settings["smoothing"], "smoothing"), noise, space)
        model.training = settings["training"]
        return model
