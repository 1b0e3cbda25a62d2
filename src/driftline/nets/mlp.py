"""The network for tables and flat arrays."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from driftline.linear import linear
from driftline.moments import Moments
from driftline.tensors import TILE, flat, is_tracked, spans

_TIME_FREQUENCIES = 8
_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Architecture:
    """An MLP's size. Its Fourier features have ``waves`` frequencies, from 1 to ``top_frequency``.

    For noise with heavy tails, ``reach`` is the data's largest coordinate. Whatever lies well past it is noise.
    """

    width: int
    depth: int
    waves: int
    top_frequency: float
    reach: float | None = None


class MLP(nn.Module):
    """Predicts the standard noise in ``x`` as the best Gaussian's answer plus a learnt correction.

    Along each principal axis, input and output are scaled to unit variance at every noise level. Untrained,
    it is the Gaussian with the data's moments, and exact linear relations between columns always hold.
    """

    mean: Tensor
    axes: Tensor
    variances: Tensor
    remainder: Tensor
    frequencies: Tensor
    wave_vectors: Tensor
    time_frequencies: Tensor

    def __init__(self, architecture: Architecture, moments: Moments, seed: int = 0) -> None:
        super().__init__()
        self.architecture = architecture
        generator = torch.Generator().manual_seed(seed)
        dimension, rank = moments.axes.shape
        for name, tensor in vars(moments).items():
            self.register_buffer(name, tensor.float(), persistent=False)

        frequencies = torch.logspace(0, math.log10(architecture.top_frequency), architecture.waves)
        directions = torch.randn(dimension, architecture.waves, generator=generator)
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("wave_vectors", directions / directions.norm(dim=0) * frequencies)
        self.register_buffer("time_frequencies", torch.arange(1, _TIME_FREQUENCIES + 1) / 4)

        inputs = rank + 2 * architecture.waves + 2 * _TIME_FREQUENCIES
        sizes = [inputs, *[architecture.width] * architecture.depth]
        # Any smaller, and the network starts so nearly linear that it can take thousands of steps to bend.
        hidden = [torch.randn(out, fan, generator=generator) / fan**0.5 for fan, out in pairwise(sizes)]
        self.weights = nn.ParameterList([*hidden, torch.zeros(rank, architecture.width)])
        self.biases = nn.ParameterList([torch.zeros(len(weight)) for weight in self.weights])
        self.float()

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        """The noise in points ``(batch, *event)`` at levels ``(batch,)``, computed in the points' dtype."""
        return self._run(x, level, traced=False)[0]

    def with_divergence(self, x: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """That noise and its exact divergence, several times faster than by autograd. Only for ``reach=None``."""
        return self._run(x, level, traced=True)

    def _run(self, x: Tensor, level: Tensor, traced: bool) -> tuple[Tensor, Tensor]:
        axes, variances = self.axes.to(x.dtype), self.variances.to(x.dtype)
        # Vector units round a ragged last few rows differently, which would tie a row to its batch size.
        padding = (0, 0, 0, -len(x) % _ROW_MULTIPLE)
        centred, level = pad(flat(x) - self.mean, padding), pad(level[:, None], padding, value=1.0)
        if self.architecture.reach is not None:
            bound, whole = self.architecture.reach + 4 * level, centred
            centred = whole.clamp(-bound, bound)
        along = centred @ axes
        inverse_spread = (variances + level.square()).rsqrt()
        white = along * inverse_spread

        waves = self._waves(centred, level)
        hidden, slopes = torch.cat([white, *waves], dim=1), []
        *layers, last = ((w.to(x.dtype), b.to(x.dtype)) for w, b in zip(self.weights, self.biases, strict=True))
        for layer in layers:
            hidden = linear(hidden, *layer)
            gate = hidden.sigmoid() if traced else None
            hidden = silu(hidden, inplace=not is_tracked(hidden) and not traced)
            if gate is not None:
                slopes.append(gate.lerp(gate.new_ones(()), hidden))
        # Far above the data's spread the Gaussian's answer is right, and training seldom goes there.
        gain = variances.sqrt() * (1 + level.square() / (4 * variances.max() + 1)).rsqrt()
        correction = linear(hidden, *last) * gain

        noise = ((level * white + correction) * inverse_spread) @ axes.T
        if along.shape != centred.shape:
            noise = noise + (centred - along @ axes.T) * level / (self.remainder + level.square())
        if self.architecture.reach is not None:
            noise = noise + (whole - centred) / level
        trace = (level * inverse_spread.square()).sum(1) if traced else level[:, 0]
        if traced:
            trace = trace + (self._diagonal(inverse_spread, waves, slopes) * gain * inverse_spread).sum(1)
        return noise[: len(x)].reshape(x.shape), trace[: len(x)]

    def _diagonal(self, inverse_spread: Tensor, waves: list[Tensor], slopes: list[Tensor]) -> Tensor:
        """The derivative of each output of the last layer along its own axis, by carrying all axes forwards."""
        first, *middle, last = (weight.to(inverse_spread.dtype) for weight in self.weights)
        rank, count = len(last), self.architecture.waves
        of_white, of_waves = first[:, :rank].T.contiguous(), first[:, rank : rank + 2 * count].contiguous()
        rates = (self.axes.T @ self.wave_vectors).to(first.dtype).repeat(1, 2)
        turned = torch.cat([waves[1], -waves[0]], dim=1)
        parts = []
        for rows in spans(len(turned), TILE // 2 // last.numel()):
            tangents = inverse_spread[rows, :, None] * of_white
            if count:
                tangents = linear(turned[rows, None] * rates, of_waves).add_(tangents)
            for weight, slope in zip(middle, slopes, strict=False):
                tangents = linear(tangents.mul_(slope[rows, None]), weight)
            parts.append(tangents.mul_(slopes[-1][rows, None]).mul_(last).sum(2))
        return torch.cat(parts)

    def _waves(self, x: Tensor, level: Tensor) -> list[Tensor]:
        """Fourier features of the point, each silenced once the noise has scrambled it, and of the level."""
        phase, time_phase = x @ self.wave_vectors.to(x.dtype), level.log() * self.time_frequencies
        # The floor keeps out subnormal numbers, which are slow.
        damping = (level.square() * (self.frequencies.square() / -8)).clamp(min=-16).exp()
        return [phase.sin() * damping, phase.cos() * damping, time_phase.sin(), time_phase.cos()]
