"""Carrying given points from one time to another."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from driftline.flow.method import GridLike, Method, rows_at_once
from driftline.models.base import Model, check_model
from driftline.solvers.rule import Solver
from driftline.tensors import Points, Time, as_time, result_dtype, spans, working_dtype

_DEFAULT_CALLS = 128


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The path of each point.

    Attributes:
        times: ``(steps + 1,)``, or ``(steps + 1, batch)`` where samples have times of their own. A sample
            repeats its time while it retries an adaptive step or waits for the others.
        points: ``(steps + 1, batch, *event)``.
    """

    times: Tensor
    points: Tensor
    model: Model = field(repr=False)

    @cached_property
    def denoised(self) -> Tensor:
        """The denoiser at every point. It costs one model call a step, when first read."""
        return torch.stack([self.model.denoise(x, t) for x, t in zip(self.points, self.times, strict=True)])


def transport(
    model: Model,
    x: Points,
    start: Time,
    end: Time,
    *,
    solver: str | Solver | None = None,
    grid: GridLike | None = None,
    calls: int | None = None,
    tolerance: float | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Carry points along the flow from time ``start`` to time ``end``, in either direction.

    Args:
        x: ``(batch, *event)``, in the model's working space.
        start: A number or ``(batch,)``, as is ``end``.
        solver: A name in ``solvers.SOLVERS``, or a step rule.
        grid: A name in ``solvers.GRIDS``, a ``Grid``, or the times themselves.
        calls: The most model calls that a point may take; 128 by default.
        tolerance: The error allowed in each adaptive step, in place of ``calls``.
        batch_size: How many points are integrated together.
    """
    check_model(model)
    method = Method.of(solver, grid, calls, tolerance, default_calls=_DEFAULT_CALLS)
    x = model.as_points(x)
    ends = as_time(start, "start", x), as_time(end, "end", x)

    def carry(rows: slice) -> Tensor:
        first, last = (t[rows] if t.ndim else t for t in ends)
        return method.arrive(model, x[rows], first, last, working_dtype(x)).to(result_dtype(x))

    return torch.cat([carry(rows) for rows in spans(len(x), rows_at_once(model, batch_size))])


def trajectory(
    model: Model,
    x: Points,
    start: Time,
    end: Time,
    *,
    solver: str | Solver | None = None,
    grid: GridLike | None = None,
    calls: int | None = None,
    tolerance: float | None = None,
) -> Trajectory:
    """As :func:`transport`, keeping every step."""
    check_model(model)
    method = Method.of(solver, grid, calls, tolerance, default_calls=_DEFAULT_CALLS)
    x = model.as_points(x)
    steps = method.follow(model, x, as_time(start, "start", x), as_time(end, "end", x), working_dtype(x))
    times, points = zip(*((t, point.to(result_dtype(x))) for t, point in steps), strict=True)
    return Trajectory(torch.stack(torch.broadcast_tensors(*times)).to(working_dtype(x)), torch.stack(points), model)
