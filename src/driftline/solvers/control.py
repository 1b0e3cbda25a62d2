"""Controllers, which pick each step's end and decide whether it stands."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from driftline.errors import InputError
from driftline.solvers.rule import Step
from driftline.tensors import flat, per_sample

_MOST_STEPS = 10_000


class Controller(ABC):
    """The schedule of one run, on the solver's clock."""

    clock: Tensor

    @abstractmethod
    def propose(self) -> Tensor | None:
        """Where the next step should end, or ``None`` when the run is over."""

    @abstractmethod
    def judge(self, before: Step, attempt: Step) -> Step:
        """Move the clock, and return the state to go on from."""


class FixedSteps(Controller):
    def __init__(self, clocks: Tensor) -> None:
        self.clock, *self._ahead = clocks

    def propose(self) -> Tensor | None:
        return self._ahead[0] if self._ahead else None

    def judge(self, before: Step, attempt: Step) -> Step:
        self.clock = self._ahead.pop(0)
        return attempt


class ErrorControl(Controller):
    """Gives each sample its own steps, so that its result does not depend on the rest of the batch.

    Args:
        start: ``(batch,)``, as is ``end``.
        order: The solver's order.
        allowed: The error allowed to each sample, given the state and the clock.
    """

    def __init__(self, start: Tensor, end: Tensor, order: int, allowed: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.clock, self._end, self._order, self._allowed = start, end, order, allowed
        # Without a cap, a step could stride over structure that none of its stages touches.
        self._longest = (end - start).detach().abs() / 4
        self._size = self._longest / 4
        self._target = start
        self._attempts = 0

    def propose(self) -> Tensor | None:
        left = self._end - self.clock
        if not left.any():
            return None
        self._attempts += 1
        if self._attempts > _MOST_STEPS:
            raise InputError(f"tolerance was not met in {_MOST_STEPS:,} steps; loosen it or use float64 points")
        self._target = self._end.where(left.abs() <= 1.01 * self._size, self.clock + left.sign() * self._size)
        return self._target

    def judge(self, before: Step, attempt: Step) -> Step:
        assert attempt.error is not None
        with torch.no_grad():
            allowed = self._allowed(before.state, self.clock.minimum(self._target))
            ratio = flat(attempt.error).square().mean(1).sqrt().detach() / allowed.detach()
            growth = (0.9 * ratio ** (-1 / self._order)).clamp(0.2, 5.0)
            self._size = ((self._target - self.clock).detach().abs() * growth).minimum(self._longest)
        accepted = ratio <= 1
        self.clock = self._target.where(accepted, self.clock)
        keep = per_sample(accepted, attempt.state).bool()
        state = attempt.state.where(keep, before.state)
        if before.memory is None:
            return Step(state, attempt.memory if accepted.all() else None)
        return Step(state, attempt.memory.where(keep, before.memory))
