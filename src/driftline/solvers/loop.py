"""The one integration loop."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from driftline.solvers.control import Controller, ErrorControl, FixedSteps
from driftline.solvers.frames import Frame
from driftline.solvers.rule import Field, Solver, Step
from driftline.tensors import flat


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in a step: ``relative · √(t² + fine²)``, plus the rounding of the model's input.

    Apart from that rounding it does not depend on where the points lie, so shifting the data changes nothing.
    """

    relative: float
    fine: float
    rounding: float
    dimension: int

    def allowed(self, x: Tensor, t: Tensor) -> Tensor:
        # Columns past the point's own hold integrals, which the model never sees.
        size = flat(x)[:, : self.dimension].square().mean(1).sqrt()
        return self.relative * (t.square() + self.fine**2).sqrt() + self.rounding * size


def integrate(
    drift: Field, x: Tensor, times: Tensor, solver: Solver, frame: Frame, tolerance: Tolerance | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Follow ``dx/dt = drift(x, t)``, and yield the time and the points after each step.

    Args:
        x: Float64 points at ``times[0]``.
        times: ``(steps + 1,)`` or ``(steps + 1, batch)``. With a tolerance, only the two ends count.
    """
    start, end, clocks = times[0], times[-1], frame.clock(times)
    low, high = start.minimum(end).detach(), start.maximum(end).detach()

    def time_at(clock: Tensor) -> Tensor:
        # Rounding in the frame must neither miss an end nor pass it.
        t = frame.time(clock)
        # Only a stochastic step goes below the lower end, and it means to.
        floor = low * (clock >= clocks[0].minimum(clocks[-1]) * (1 - 1e-12))
        exact = high.where(clock == clocks[0].maximum(clocks[-1]), t.detach().clamp(floor, high))
        exact = low.where(clock == clocks[0].minimum(clocks[-1]), exact)
        return exact + (t - t.detach())

    def field(y: Tensor, clock: Tensor) -> Tensor:
        t = time_at(clock)
        return frame.slope(drift(frame.point(y, t), t), y, t)

    def allowed(y: Tensor, clock: Tensor) -> Tensor:
        assert tolerance is not None
        t = time_at(clock)
        return tolerance.allowed(frame.point(y, t), t) / frame.unit(t)

    controller: Controller = (
        FixedSteps(clocks)
        if tolerance is None
        else ErrorControl(clocks[0].expand(len(x)), clocks[-1].expand(len(x)), solver.order, allowed)
    )
    current = Step(frame.state(x, start))
    while (target := controller.propose()) is not None:
        attempt = solver.step(field, current.state, controller.clock, target, current.memory)
        current = controller.judge(current, attempt)
        t = time_at(controller.clock)
        yield t, frame.point(current.state, t)
