"""From a caller's solver, grid and budget to a run of the integration loop."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch
from torch import Tensor

from driftline.errors import InputError, positive_number, whole_number
from driftline.models.base import Model
from driftline.solvers.catalog import default_solver, named_solver
from driftline.solvers.frames import Frame, GaussianFrame
from driftline.solvers.grids import Grid, named_grid, own_times
from driftline.solvers.loop import Tolerance, integrate
from driftline.solvers.rule import Solver
from driftline.solvers.runge_kutta import DOPRI5, EULER
from driftline.tensors import is_finite, per_sample

GridLike: TypeAlias = str | Grid | Sequence[float] | Tensor

_DEFAULT_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-9}


@dataclass(frozen=True)
class Method:
    """How to integrate: on a ``Grid`` within ``calls``, on the caller's own times, or, with neither, adaptively."""

    solver: Solver
    grid: Grid | Tensor | None
    calls: int = 0
    tolerance: float | None = None

    @classmethod
    def of(
        cls,
        solver: str | Solver | None,
        grid: GridLike | None,
        calls: int | None,
        tolerance: float | None,
        *,
        default_calls: int,
    ) -> Self:
        rule = None if solver is None else named_solver(solver)
        scheduled = calls is not None or grid is not None
        if tolerance is not None:
            if scheduled:
                raise InputError("tolerance picks its own steps; give either it, or calls and a grid")
            if rule is not None and not rule.estimates_error:
                raise InputError('tolerance needs solver="adaptive"; give this solver a budget of calls instead')
            return cls(rule or DOPRI5, None, tolerance=positive_number(tolerance, "tolerance"))
        if rule is not None and rule.estimates_error and not scheduled:
            return cls(rule, None)

        if grid is None or isinstance(grid, str | Grid):
            budget = default_calls if calls is None else whole_number(calls, "calls", least=1)
            rule = rule or default_solver(budget)
            # The adapted grid's first step is long, which only an exponential solver takes well.
            grid = ("adapted" if rule.exponential else "karras") if grid is None else grid
            return cls(rule, named_grid(grid) if isinstance(grid, str) else grid, budget)
        if calls is not None:
            raise InputError("a grid of times fixes the number of calls; give either it or calls")
        times = own_times(grid)
        return cls(rule or default_solver(len(times) - 1), times)

    def arrive(self, model: Model, x: Tensor, start: Tensor, end: Tensor, dtype: torch.dtype) -> Tensor:
        """The last points of :meth:`follow`."""
        return deque(self.follow(model, x, start, end, dtype), maxlen=1)[0][1]

    def follow(
        self, model: Model, x: Tensor, start: Tensor, end: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the time and the float64 points, at the start and after each step.

        Args:
            dtype: The precision in which the model is called.
        """
        x, (start, end) = x.double(), torch.broadcast_tensors(start, end)
        yield start, x
        if len(x) == 0 or (start == end).all():
            return

        def drift(points: Tensor, t: Tensor) -> Tensor:
            velocity = model.drift(points.to(dtype), t)
            if not is_finite(velocity):
                raise InputError(f"the model's drift is not finite near t = {t.max():.3g}; check its output there")
            return velocity.double()

        # A singular model's drift diverges at t = 0, so one call of the denoiser takes the last step.
        lands = (end == 0) & (start > 0) & model.singular
        solver, times = self._schedule(model, start, end, lands)
        frame = Frame()
        if solver.exponential:
            frame = GaussianFrame(model.moments.mean.reshape(model.event_shape), model.scales.coarse)
        tolerance = None
        if self.grid is None:
            relative = self.tolerance or _DEFAULT_TOLERANCE[dtype]
            tolerance = Tolerance(relative, model.scales.fine, torch.finfo(dtype).eps)

        for t, x in integrate(drift, x, times, solver, frame, tolerance):  # noqa: B020
            yield t, x
        if lands.any():
            # At t = 0 the denoiser gives the nearest data, where every trajectory ends. But a caller's own
            # grid is followed to the letter, with Euler's step.
            level = times[-1] * isinstance(self.grid, Tensor)
            landed = model.denoise(x.to(dtype), level).double()
            yield end, landed.where(per_sample(lands, x).bool(), x)

    def _schedule(self, model: Model, start: Tensor, end: Tensor, lands: Tensor) -> tuple[Solver, Tensor]:
        """The solver and the times of the loop, which stops short of 0 in the rows that land."""
        landing = bool(lands.any())
        if self.grid is None:
            stop = start.clamp(max=1e-3 * model.scales.fine)
            return self.solver, torch.stack([start, stop.where(lands, end)])
        if isinstance(self.grid, Tensor):
            ends = self.grid[0], self.grid[-1]
            if not all(
                given.isclose(own.to(given), 1e-6, 0).all() for given, own in zip((start, end), ends, strict=True)
            ):
                raise InputError(f"grid runs from {ends[0]:g} to {ends[1]:g}; it must run from start to end")
            return self.solver, self.grid[: len(self.grid) - landing].to(start)

        calls = self.calls - landing
        if calls == 0 and not (lands | (start == end)).all():
            raise InputError("calls is 1, but rows that end at 0 and rows that do not need one each; give 2 or more")
        solver = self.solver if self.solver.steps_within(calls) > 0 else EULER
        steps = solver.steps_within(calls)
        if landing:
            end = self.grid.times(start, end, steps + 1, model.scales)[-2].where(lands, end)
        return solver, self.grid.times(start, end, steps, model.scales)


def rows_at_once(model: Model, batch_size: int | None) -> int:
    """How many points to integrate together; the default bounds memory and keeps a network in cache."""
    if batch_size is not None:
        return whole_number(batch_size, "batch_size", least=1)
    rows, numbers = (1 << 11, 1 << 19) if model.device.type == "cpu" else (1 << 16, 1 << 22)
    return max(1, min(rows, numbers // len(model.moments.mean)))
