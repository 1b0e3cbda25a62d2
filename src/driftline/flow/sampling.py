"""New samples, from seeded noise."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Unpack

import torch
from torch import Tensor

from driftline.errors import whole_number
from driftline.flow.method import Method, Options
from driftline.flow.prior import Prior, prior_points
from driftline.models.base import Model
from driftline.noise.standard import is_gaussian

if TYPE_CHECKING:
    import pandas as pd


def sample(model: Model, n: int, **options: Unpack[Options]) -> "Tensor | pd.DataFrame":
    """Draw ``n`` samples in the user's units: a data frame if the model was made from one, else a tensor.

    Args:
        options: ``seed``, ``solver``, ``grid``, ``calls`` (32 by default), ``tolerance``, ``eta``, ``batch_size``.
            Sample ``i`` depends only on ``(seed, i)``. Given as times, a grid also sets where sampling starts.
    """
    batches = sample_batches(model, n, **options)
    first = next(batches)
    samples = first.new_empty((n, *first.shape[1:]))
    samples[: len(first)], filled = first, len(first)
    for batch in batches:
        samples[filled : filled + len(batch)] = batch
        filled += len(batch)
    return samples if model.schema is None else model.schema.frame(samples)


def sample_batches(model: Model, n: int, **options: Unpack[Options]) -> Iterator[Tensor]:
    """The rows of :func:`sample` as tensors, a batch at a time, in memory that does not grow with ``n``."""
    count = whole_number(n, "n", least=0)
    calls = 32 if is_gaussian(getattr(model, "noise", Model.noise)) else 64
    prior, method = Prior.of(Method.of(model, options, default_calls=calls, default_tolerance=1e-4), rising=False)
    dtype = torch.promote_types(model.dtype, torch.float32)

    def draw(rows: slice) -> Tensor:
        x = method.arrive(
            prior_points(model, method.seed, rows, prior.t), prior.time, 0 * prior.time, dtype, rows.start
        )
        return model.to_data(x.to(dtype)).to(model.data_dtype)

    return map(draw, method.batches(count))
