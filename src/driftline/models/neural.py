"""Models whose denoiser is a network."""

import math
from dataclasses import asdict
from typing import Self

import torch
from torch import Tensor, nn

from driftline.data.transform import Cells, ColumnTransform
from driftline.errors import InputError
from driftline.models.base import Model
from driftline.moments import Moments
from driftline.nets.mlp import MLP, Architecture
from driftline.nets.parameterisation import Parameterisation, SmoothedNoise, estimate_noise
from driftline.noise import Family
from driftline.noise.standard import is_gaussian, require_gaussian
from driftline.scales import Scales
from driftline.storage import State, grouped
from driftline.tensors import per_sample, working_dtype


class Neural(Model):
    """A network ``F(x, t)`` that computes in the dtype of ``x``, made a denoiser by a parameterisation."""

    def __init__(
        self,
        network: nn.Module,
        parameterisation: Parameterisation,
        event_shape: tuple[int, ...],
        moments: Moments,
        scales: Scales,
    ) -> None:
        self.network, self.parameterisation = network, parameterisation
        self.event_shape, self.dtype, self.device = event_shape, torch.float32, moments.mean.device
        self._moments, self._scales = moments, scales

    @property
    def moments(self) -> Moments:
        return self._moments

    @property
    def scales(self) -> Scales:
        return self._scales

    def _denoise(self, x: Tensor, t: Tensor) -> Tensor:
        return x + per_sample(t.square(), x) * self._score(x, t)

    def _drift(self, x: Tensor, t: Tensor) -> Tensor:
        return -per_sample(t, x) * self._score(x, t)

    def _score(self, x: Tensor, t: Tensor) -> Tensor:
        # Dividing the coefficients by t², rather than D - x, keeps every digit as t reaches 0.
        t = t.clamp(min=1e-30)
        c_in, c_skip, c_out, t_net = self.parameterisation.coefficients(t)
        output = self.network(per_sample(c_in, x) * x, t_net.to(x.dtype))
        return per_sample((c_skip - 1) / t.square(), x) * x + per_sample(c_out / t.square(), x) * output


class Fitted(Neural):
    """What ``fit`` returns: a network in a standardised working space, and the way back to the user's units.

    Attributes:
        training: What the fit did: its ``steps``, the ``kept_step`` whose weights these are, the ``rows`` it
            was given, how many were ``held_out``, and whether it ``stopped_early`` to avoid memorising.
    """

    network: MLP
    parameterisation: SmoothedNoise

    def __init__(
        self,
        network: MLP,
        parameterisation: SmoothedNoise,
        event_shape: tuple[int, ...],
        moments: Moments,
        scales: Scales,
        transform: ColumnTransform,
        data_dtype: torch.dtype,
        training: dict[str, int],
        noise: Family,
    ) -> None:
        super().__init__(network.requires_grad_(False), parameterisation, event_shape, moments, scales)
        self.transform, self._data_dtype, self.training, self.noise = transform, data_dtype, training, noise

    @property
    def data_dtype(self) -> torch.dtype:
        return self._data_dtype

    def to_data(self, x: Tensor) -> Tensor:
        return self.transform.restore(x)

    def drift_and_divergence(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor] | None:
        if not is_gaussian(self.noise) or len(self.moments.variances) < len(self.moments.mean):
            return None
        level = self._level(x, t)
        noise, trace = self.network.with_divergence(x, level)
        return per_sample(t / level, x) * noise, (t / level).to(x.dtype) * trace

    def cells(self, data: Tensor) -> Cells:
        middles, lengths, log_volume = self.transform.cells(data)
        # The network keeps a constant column as a thin Gaussian, whose density is no part of the data's.
        constants = int((self.transform.scale == 0).sum())
        thin = math.log(self.parameterisation.smoothing * math.sqrt(2 * math.pi))
        if constants and not is_gaussian(self.noise):
            thin = math.nan
        return Cells(middles.to(working_dtype(data)), lengths, log_volume + constants * thin)

    def _denoise(self, x: Tensor, t: Tensor) -> Tensor:
        if is_gaussian(self.noise):
            return super()._denoise(x, t)
        if not self.noise.affine:
            raise InputError("this noise's drift is not affine, so the network learnt no denoiser; use drift")
        level = self._level(x, t)
        return x - per_sample(t / level, x) ** 2 * estimate_noise(self.network, self.noise, x, level)

    def _drift(self, x: Tensor, t: Tensor) -> Tensor:
        if is_gaussian(self.noise):
            return super()._drift(x, t)
        level = self._level(x, t)
        return per_sample(t / level, x) * self.noise.drift(estimate_noise(self.network, self.noise, x, level), level)

    def _score(self, x: Tensor, t: Tensor) -> Tensor:
        require_gaussian(self.noise, "the score from a network")
        return super()._score(x, t)

    def _level(self, x: Tensor, t: Tensor) -> Tensor:
        return self.parameterisation.coefficients(t).t_net.to(x.dtype)

    def _state(self) -> State:
        settings = {
            "kind": "fitted",
            "network": {"kind": "mlp"} | asdict(self.network.architecture),
            "smoothing": self.parameterisation.smoothing,
            "event_shape": self.event_shape,
            "scales": asdict(self.scales),
            "data_dtype": str(self.data_dtype).removeprefix("torch."),
            "training": self.training,
        }
        parts = grouped(network=self.network.state_dict(), moments=vars(self.moments), transform=vars(self.transform))
        return State(settings, parts)

    @classmethod
    def _from_state(cls, state: State, noise: Family) -> Self:
        settings, moments = state.settings, Moments(**state.group("moments"))
        architecture = Architecture(**{key: value for key, value in settings["network"].items() if key != "kind"})
        network = MLP(architecture, moments).to(moments.mean.device)
        network.load_state_dict(state.group("network"))
        return cls(
            network,
            SmoothedNoise(settings["smoothing"]),
            tuple(settings["event_shape"]),
            moments,
            Scales(**settings["scales"]),
            ColumnTransform(**state.group("transform")),
            _DTYPES[settings["data_dtype"]],
            settings["training"],
            noise,
        )


_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
