"""New samples, from seeded noise."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from driftline.errors import InputError, whole_number
from driftline.flow.method import GridLike, Method, rows_at_once
from driftline.models.base import Model, check_model
from driftline.random import resolve_seed, standard_noise
from driftline.solvers.rule import Solver
from driftline.tensors import spans

if TYPE_CHECKING:
    import pandas as pd

_DEFAULT_CALLS = 32


def sample(
    model: Model,
    n: int,
    *,
    seed: int | None = None,
    solver: str | Solver | None = None,
    grid: GridLike | None = None,
    calls: int | None = None,
    tolerance: float | None = None,
    batch_size: int | None = None,
) -> "Tensor | pd.DataFrame":
    """Draw ``n`` samples in the user's units: a data frame if the model was made from one, else a tensor.

    Sample ``i`` depends only on ``(seed, i)``; with no seed, every call differs. The other arguments are those
    of ``transport``, with 32 calls by default. Given as times, a grid also sets where sampling starts.
    """
    batches = sample_batches(
        model, n, seed=seed, solver=solver, grid=grid, calls=calls, tolerance=tolerance, batch_size=batch_size
    )
    first = next(batches)
    samples = first.new_empty((n, *first.shape[1:]))
    samples[: len(first)], filled = first, len(first)
    for batch in batches:
        samples[filled : filled + len(batch)] = batch
        filled += len(batch)
    return samples if model.schema is None else model.schema.frame(samples)


def sample_batches(
    model: Model,
    n: int,
    *,
    seed: int | None = None,
    solver: str | Solver | None = None,
    grid: GridLike | None = None,
    calls: int | None = None,
    tolerance: float | None = None,
    batch_size: int | None = None,
) -> Iterator[Tensor]:
    """The rows of :func:`sample` as tensors, a batch at a time, in memory that does not grow with ``n``."""
    check_model(model)
    count, key = whole_number(n, "n", least=0), resolve_seed(seed)
    method = Method.of(solver, grid, calls, tolerance, default_calls=_DEFAULT_CALLS)
    t_max = model.scales.t_max
    if isinstance(times := method.grid, Tensor):
        if times[0] < times[-1]:
            raise InputError("grid rises, and sampling runs from noise down to data; reverse it")
        t_max = float(times[0])
        method = replace(method, grid=torch.cat([times[times > 0], times.new_zeros(1)]))
    start, end = torch.tensor([t_max, 0.0], dtype=torch.float64, device=model.device)
    dtype = torch.promote_types(model.dtype, torch.float32)

    def draw(rows: slice) -> Tensor:
        x = prior_points(model, key, rows, t_max)
        return model.to_data(method.arrive(model, x, start, end, dtype).to(dtype))

    return map(draw, spans(count, rows_at_once(model, batch_size)))


def prior_points(model: Model, seed: int, rows: slice, t: float) -> Tensor:
    """Where these samples start: float64 points with the mean and covariance of the model at time ``t``."""
    latent = standard_noise(model.noise, seed, rows, model.event_shape)
    return model.moments.prior(latent.to(model.device), t)
