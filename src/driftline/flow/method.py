"""From a caller's solver, grid and budget to a run of the integration loop."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeAlias, TypedDict

import torch
from torch import Tensor

from driftline.errors import InputError, positive_number, whole_number
from driftline.models.base import Model, check_model
from driftline.noise import ScaleFamily
from driftline.noise.standard import is_gaussian, require_gaussian
from driftline.random import resolve_seed, standard_noise
from driftline.solvers.catalog import default_solver, named_solver
from driftline.solvers.frames import Frame, GaussianFrame, WithVolume
from driftline.solvers.grids import Grid, named_grid, own_times
from driftline.solvers.loop import Tolerance, integrate
from driftline.solvers.rule import Field, Solver
from driftline.solvers.runge_kutta import DOPRI5, EULER, Tableau
from driftline.solvers.stochastic import MIDPOINT, Stochastic
from driftline.tensors import is_finite, per_sample, spans

GridLike: TypeAlias = str | Grid | Sequence[float] | Tensor

_STEP_NOISE = 1


class Options(TypedDict, total=False):
    """What every call that follows the flow takes.

    Attributes:
        solver: A name in ``solvers.SOLVERS``, or a step rule.
        grid: A name in ``solvers.GRIDS``, a ``Grid``, or the times themselves.
        calls: The most model calls that a point may take.
        tolerance: The error allowed in each adaptive step, in place of ``calls``.
        eta: Above 0, the steps are stochastic. They keep every marginal, and cannot be inverted.
        seed: Row ``i``'s randomness depends only on ``(seed, i)``; with none, every call differs.
        batch_size: How many points are integrated together.
    """

    solver: str | Solver | None
    grid: GridLike | None
    calls: int | None
    tolerance: float | None
    eta: float
    seed: int | None
    batch_size: int | None


@dataclass(frozen=True)
class Method:
    """How to integrate a model: on a ``Grid`` within ``calls``, on given times, or, with neither, adaptively."""

    model: Model
    solver: Solver
    grid: Grid | Tensor | None
    calls: int
    tolerance: float | None
    eta: float
    seed: int
    batch_size: int

    @classmethod
    def of(
        cls, model: Model, options: Options, *, default_calls: int | None, default_tolerance: float | None = None
    ) -> Self:
        """Check the options. With no ``default_calls``, or for a rough flow, the default is adaptive steps."""
        check_model(model)
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}; choose {', '.join(Options.__annotations__)}")
        solver, grid = options.get("solver"), options.get("grid")
        calls, tolerance = options.get("calls"), options.get("tolerance")
        rule = None if solver is None else named_solver(solver)
        eta = positive_number(options["eta"], "eta") if options.get("eta") else 0.0
        if eta:
            require_gaussian(model.noise, "stochastic sampling")
            rule, default_calls = rule or MIDPOINT, round(128 * min(1 + eta**2, 16))
            if tolerance is not None or not isinstance(rule, Tableau) or rule.estimates_error:
                raise InputError("with eta, each step stands alone; use calls, and euler, heun, rk4 or the default")
        rest = eta, resolve_seed(options.get("seed")), _rows_at_once(model, options.get("batch_size"))

        scheduled = calls is not None or grid is not None
        if tolerance is not None:
            if scheduled:
                raise InputError("tolerance picks its own steps; give either it, or calls and a grid")
            if rule is not None and not rule.estimates_error:
                raise InputError('tolerance needs solver="adaptive"; give this solver a budget of calls instead')
            return cls(model, rule or DOPRI5, None, 0, positive_number(tolerance, "tolerance"), *rest)
        if not scheduled and (rule.estimates_error if rule else default_calls is None or not model.smooth):
            return cls(model, rule or DOPRI5, None, 0, None if rule else default_tolerance, *rest)

        if grid is None or isinstance(grid, str | Grid):
            budget = (default_calls or 128) if calls is None else whole_number(calls, "calls", least=1)
            rule = rule or default_solver(budget)
            # The adapted grid's first step is long, which only an exponential solver takes well.
            grid = ("adapted" if _is_exponential(model, rule) else "karras") if grid is None else grid
            return cls(model, rule, named_grid(grid) if isinstance(grid, str) else grid, budget, None, *rest)
        if calls is not None:
            raise InputError("a grid of times fixes the number of calls; give either it or calls")
        times = own_times(grid)
        return cls(model, rule or default_solver(len(times) - 1), times, 0, None, *rest)

    def batches(self, count: int) -> Iterator[slice]:
        return spans(count, self.batch_size)

    def arrive(
        self, x: Tensor, start: Tensor, end: Tensor, dtype: torch.dtype, first_row: int = 0, field: Field | None = None
    ) -> Tensor:
        """The last points of :meth:`follow`."""
        return deque(self.follow(x, start, end, dtype, first_row, field), maxlen=1)[0][1]

    def follow(
        self, x: Tensor, start: Tensor, end: Tensor, dtype: torch.dtype, first_row: int = 0, field: Field | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the time and the float64 points, at the start and after each step.

        Args:
            dtype: The precision in which the model is called.
            field: In place of the drift, the rates of flat points followed by columns of its divergence.
        """
        model, x, (start, end) = self.model, x.double(), torch.broadcast_tensors(start, end)
        if self.eta and (start < end).any():
            raise InputError("a stochastic run cannot be inverted or go towards noise; leave out eta")
        yield start, x
        if len(x) == 0 or (start == end).all():
            return

        def drift(points: Tensor, t: Tensor) -> Tensor:
            velocity = (field or model.steer)(points.to(dtype), t)
            if not is_finite(velocity):
                raise InputError(f"the model's drift is not finite near t = {t.max():.3g}; check its output there")
            return velocity.double()

        # A singular model's drift diverges at t = 0, so one call of the denoiser takes the last step.
        lands = (end == 0) & (start > 0) & model.singular
        solver, times = self._schedule(start, end, lands)
        frame, mean = Frame(), model.moments.mean
        if _is_exponential(model, solver):
            frame = GaussianFrame(mean if field else mean.reshape(model.event_shape), model.scales.coarse)
        if field:
            frame = WithVolume(frame, len(mean))
        if self.eta:
            rows = slice(first_row, first_row + len(x))
            normal = partial(standard_noise, model.noise, self.seed, rows, model.event_shape, _STEP_NOISE)
            solver = Stochastic(solver, self.eta, frame, normal)
        tolerance = None
        if self.grid is None:
            # A network is itself far less accurate than this, and a rough flow takes many steps at each jump.
            default = 1e-5 if dtype != torch.float64 or not model.exact else 1e-10 if model.smooth else 1e-8
            tolerance = Tolerance(self.tolerance or default, model.scales.fine, torch.finfo(dtype).eps, len(mean))

        for t, x in integrate(drift, x, times, solver, frame, tolerance):  # noqa: B020
            yield t, x
        if lands.any():
            # Every trajectory ends on the nearest data. But a caller's own grid is followed to the letter.
            literal = isinstance(self.grid, Tensor) and is_gaussian(model.noise)
            landed = model.denoise(x.to(dtype), times[-1]) if literal else model.land(x.to(dtype))
            yield end, landed.double().where(per_sample(lands, x).bool(), x)

    def _schedule(self, start: Tensor, end: Tensor, lands: Tensor) -> tuple[Solver, Tensor]:
        """The solver and the times of the loop, which stops short of 0 in the rows that land."""
        model, landing = self.model, bool(lands.any())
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


def _is_exponential(model: Model, solver: Solver) -> bool:
    """The Gaussian frame grows as ``t``, so it helps only noise that does."""
    return solver.exponential and isinstance(model.noise, ScaleFamily)


def _rows_at_once(model: Model, batch_size: int | None) -> int:
    """How many points to integrate together; the default bounds memory and keeps a network in cache."""
    if batch_size is not None:
        return whole_number(batch_size, "batch_size", least=1)
    rows, numbers = (1 << 11, 1 << 19) if model.device.type == "cpu" else (1 << 16, 1 << 22)
    return max(1, min(rows, numbers // len(model.moments.mean)))
