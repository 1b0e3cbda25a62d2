"""Merging posterior sums across processes, differentiably in both modes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from driftline.errors import InputError
from driftline.identity import fingerprint
from driftline.kernels.points import Posterior
from driftline.tensors import untracked


@dataclass(frozen=True)
class Ranks:
    group: Any
    device: torch.device

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    def sum(self, part: Tensor) -> Tensor:
        return _Crossing.apply(part, self, dist.ReduceOp.SUM)

    def least(self, part: Tensor) -> Tensor:
        return _Crossing.apply(part.detach(), self, dist.ReduceOp.MIN)

    def gather(self, *numbers: float) -> Tensor:
        """``(ranks, numbers)``, in float64."""
        table = torch.zeros(dist.get_world_size(self.group), len(numbers), dtype=torch.float64, device=self.device)
        table[self.rank] = table.new_tensor(numbers)
        return self.sum(table)

    def require_same(self, description: object, what: str) -> None:
        marks = self.gather(int(fingerprint(description)[:12], 16))
        if untracked(marks != marks[0]).any():
            raise InputError(f"the ranks differ in their {what}; make the same calls on every rank")

    def shared(self, *inputs: Tensor) -> list[Tensor]:
        """Inputs that every rank holds, for use with its own shard. Their gradients are summed over the ranks."""
        plain = [untracked(tensor).flatten() for tensor in inputs]
        # Whole numbers, since a sum of floats depends on the number of threads.
        marks = [
            (len(v), int((untracked(v.float()).view(torch.int32) * torch.arange(1, 1 + len(v), device=v.device)).sum()))
            for v in plain
        ]
        self.require_same(marks, "points or times")
        return [_Crossing.apply(tensor, self, None) for tensor in inputs]

    def merge(self, part: Posterior, share: float, sharp: Tensor) -> Posterior:
        """The sums over all ranks, from those over a shard with this share of the weight."""
        offset = self.least(part.offset)
        log_mass = part.log_mass + math.log(share) - (part.offset - offset) * sharp
        peak = -self.least(-log_mass)
        mass = (log_mass - peak).exp()[:, None]
        sums = self.sum(torch.cat([mass, mass * part.mean], 1))
        return Posterior(sums[:, 1:] / sums[:, :1], offset, peak + sums[:, 0].log())


class _Crossing(torch.autograd.Function):
    """From each rank's own value to one that all share by ``operation``, or, with none, the other way.

    A sum and that way back are each other's adjoints.
    """

    @staticmethod
    def forward(value: Tensor, ranks: Ranks, operation: Any) -> Tensor:
        result = value.clone(memory_format=torch.contiguous_format)
        if operation is not None:
            try:
                dist.all_reduce(result, operation, ranks.group)
            except RuntimeError as error:
                raise ConnectionError("another rank has died or stopped answering; see its own error") from error
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.ranks, ctx.operation = inputs

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor, None, None]:
        return _Crossing.apply(seed, ctx.ranks, dist.ReduceOp.SUM if ctx.operation is None else None), None, None

    @staticmethod
    def jvp(ctx: Any, change: Tensor, *_: None) -> Tensor:
        return _Crossing.apply(change, ctx.ranks, ctx.operation)

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], value: Tensor, ranks: Ranks, operation: Any) -> tuple[Tensor, int]:
        return _Crossing.apply(value.movedim(axes[0], 0), ranks, operation), 0
