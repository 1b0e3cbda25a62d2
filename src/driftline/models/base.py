"""The calls that every model answers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from driftline import storage
from driftline.data.schema import Schema, is_frame
from driftline.errors import InputError
from driftline.moments import Moments
from driftline.noise import Family, Gaussian
from driftline.scales import Scales
from driftline.tensors import (
    Points,
    Time,
    as_tensor,
    as_time,
    per_sample,
    result_dtype,
    untracked,
    working_dtype,
)


class Model(ABC):
    """The law of ``x = z + y`` at every time ``t``, for data ``z`` and noise ``y``.

    Every call takes points ``(batch, *event)`` and a time that is a number or ``(batch,)``, and its result
    keeps the points' dtype and device. A subclass's methods get them checked: ``x`` in float32 or float64 and
    not empty, ``t`` in float64 and ``(batch,)``.

    Attributes:
        event_shape: The shape of one point.
        dtype: The precision in which it is sampled.
        moments: The data's mean and covariance, from which sampling starts.
        singular: Whether the data has no density, so that the drift diverges at ``t = 0``.
        schema: The columns of the data frame that it was made from, if any.
    """

    event_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    noise: Family = Gaussian()
    singular: bool = False
    schema: Schema | None = None

    @property
    @abstractmethod
    def moments(self) -> Moments: ...

    @property
    @abstractmethod
    def scales(self) -> Scales: ...

    def denoise(self, x: Points, t: Time) -> Tensor:
        r"""The posterior mean, :math:`D(x, t) = E[z \mid x]`."""
        return self._call(self._denoise, x, t)

    def drift(self, x: Points, t: Time) -> Tensor:
        r"""Velocity of the probability flow, :math:`v = (x - D(x, t)) / t`."""
        return self._call(self._drift, x, t)

    def score(self, x: Points, t: Time) -> Tensor:
        r""":math:`\nabla \log \rho = (D(x, t) - x) / t^2`."""
        return self._call(self._score, x, t)

    def log_density(self, x: Points, t: Time) -> Tensor:
        r""":math:`\log \rho(x, t)` in nats, ``(batch,)``."""
        return self._call(self._log_density, x, t, per_row=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that ``load`` opens. An earlier model there stays whole until this one is."""
        state, folder = self._state(), Path(path)
        schema = self.schema and asdict(self.schema)
        if not any(parent.is_file() for parent in folder.parents):
            folder.parent.mkdir(parents=True, exist_ok=True)
        storage.write(folder, storage.State(state.settings | {"schema": schema}, state.tensors))

    def to(self, device: torch.device | str) -> Self:
        """This model on another device."""
        state = self._state()
        tensors = {name: tensor.to(device) for name, tensor in state.tensors.items()}
        moved = self._from_state(storage.State(state.settings, tensors))
        moved.schema = self.schema
        return moved

    def as_points(self, x: Points) -> Tensor:
        """``x`` as a tensor, checked against this model."""
        if self.schema is not None and is_frame(x):
            x = self.schema.values(x)
        points = as_tensor(x, "x")
        if points.ndim == 0 or points.shape[1:] != self.event_shape:
            expected = ", ".join(map(str, ("batch", *self.event_shape)))
            raise InputError(f"x has shape {tuple(points.shape)}; this model's event shape needs ({expected})")
        if isinstance(x, Tensor) and x.device != self.device:
            raise InputError(f"x is on {x.device} and the model on {self.device}; move either with .to()")
        return points.to(self.device)

    def to_data(self, x: Tensor) -> Tensor:
        """Points of the working space at ``t = 0``, in the units and dtype of the user's data."""
        return x.to(self.dtype)

    def _call(self, method: Callable[[Tensor, Tensor], Tensor], x: Points, t: Time, per_row: bool = False) -> Tensor:
        points = self.as_points(x)
        time = as_time(t, "t", points).expand(len(points))
        if len(points) == 0:
            return points.new_empty((0,) if per_row else points.shape, dtype=result_dtype(points))
        return method(points.to(working_dtype(points)), time).to(result_dtype(points))

    @abstractmethod
    def _denoise(self, x: Tensor, t: Tensor) -> Tensor: ...

    def _drift(self, x: Tensor, t: Tensor) -> Tensor:
        y, still = x - self._denoise(x, t), t == 0
        if not untracked(still).any():
            return self.noise.drift(y, t)
        still_rows = per_sample(still, x).bool()
        rounding = 16 * torch.finfo(x.dtype).eps * (x.abs() + self.scales.coarse)
        if untracked(still_rows & (y.abs() > rounding)).any():
            raise InputError("at t = 0, x is off this model's data and has no drift; use a time above 0")
        return self.noise.drift(y.masked_fill(still_rows, 0), t.masked_fill(still, 1))

    def _score(self, x: Tensor, t: Tensor) -> Tensor:
        self._require_noise(t, "score")
        return -self._drift(x, t) / per_sample(t, x)

    def _log_density(self, x: Tensor, t: Tensor) -> Tensor:
        raise InputError(f"a {type(self).__name__} model has no closed-form log density; only exact models do")

    def _require_noise(self, t: Tensor, quantity: str) -> None:
        if untracked(t == 0).any():
            raise InputError(f"t is 0, where this model's data has no {quantity}; use a time above 0")

    def _state(self) -> storage.State:
        raise InputError(f"a {type(self).__name__} model cannot be saved or moved; only driftline's own can")

    @classmethod
    def _from_state(cls, state: storage.State) -> Self:
        raise NotImplementedError


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"model is a {type(model).__name__}; make one with fit, load, Empirical or GaussianMixture")
