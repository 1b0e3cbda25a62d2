"""``distill``: a student that samples in one call."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from driftline.errors import InputError
from driftline.identity import fingerprint
from driftline.models.base import Model, check_model
from driftline.models.fitted import Fitted
from driftline.models.student import Student, in_units
from driftline.nets.catalog import build_network
from driftline.nets.flow_map import FlowMap
from driftline.nets.unet import UNet
from driftline.noise.standard import require_gaussian
from driftline.progress import progress_bar
from driftline.random import resolve_seed
from driftline.ranks import Ranks
from driftline.tensors import flat, per_sample
from driftline.training.budget import Budget
from driftline.training.checkpoint import Checkpoint
from driftline.training.course import Batch, Course, Pace, split_batches
from driftline.training.fit import set_label_offsets
from driftline.training.holdout import most_held_out
from driftline.training.loop import Run, train, uses_bfloat16
from driftline.training.paths import PathMaker, Paths
from driftline.training.recipe import fitting_moments, network_kind, pace_of, student_mlp_settings, unet_settings

_TEACHER_SHARE = 0.35
_OPEN_ENDED_STEPS = 4000
_USES_OF_A_PATH = 16
_MOST_NUMBERS = 1 << 28
# Below this share of a jump's usual size the loss is the squared error. Above it, it grows only as the error,
# so a point near the border between two modes goes to one of them and not to the gap.
_ROBUST_ABOVE = 0.003


def distill(
    model: Model,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int | None = 0,
    guidance: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    precision: str = "auto",
    distributed: bool = True,
    progress: bool | None = None,
) -> Student:
    """Train a flow map on the trajectories of ``model``. It samples in one call, and more exactly in up to four.

    The student keeps its teacher's columns, labels and seeds. The arguments are those of ``fit``.

    Args:
        guidance: For a labelled teacher, the scale of classifier-free guidance to build in.
    """
    budget = Budget.of(steps, seconds)
    check_model(model)
    require_gaussian(model.noise, "distillation")
    if model.leap_times(1) is not None:
        raise InputError("model is a student already; distill its teacher again")
    mixed = uses_bfloat16(precision, model.device)
    work = fingerprint((model.identity(), steps, seconds, seed, guidance, mixed))
    ranks = Ranks.sharing(work, model.device) if distributed or model.spread_over_ranks else None
    chosen = resolve_seed(seed) if ranks is None else ranks.seed(resolve_seed(seed))
    saved = None if checkpoint is None else Checkpoint(checkpoint, work)

    with torch.inference_mode(False), progress_bar("distilling", progress) as report:
        maker = PathMaker(model, guidance, chosen, ranks)
        # The student's settings come from a fixed number of paths, so that a resumed run has the same.
        first = maker.more(maker.least)
        student, pace = _untrained(model, maker, first, budget, chosen)
        paths = _enough(maker, first, pace, budget, ranks, lambda share: report(_TEACHER_SHARE * share))
        course = _Leaping(
            student, paths, pace, maker.pauses, min(most_held_out(flat(first.ends).shape[1]), maker.least // 4)
        )
        student.training = {"rows": len(paths.ends), "held_out": course.held_out}
        with torch.enable_grad():
            run = Run(budget, chosen, mixed, ranks, saved)
            train(
                student,
                student.flow_map,
                course,
                run,
                lambda share: report(_TEACHER_SHARE + (1 - _TEACHER_SHARE) * share),
            )
    return student


def _untrained(teacher: Model, maker: PathMaker, paths: Paths, budget: Budget, seed: int) -> tuple[Student, Pace]:
    shape, on_cpu = teacher.event_shape, teacher.device.type == "cpu"
    kind = network_kind(None, paths.ends, teacher.pixel_step is not None)
    # A fitted or an exact model knows its own moments, and a pretrained one does not.
    known = teacher.exact or teacher.transform is not None
    moments = teacher.moments if known else None
    if moments is None or (kind == "unet" and teacher.exact):
        moments = fitting_moments(flat(paths.ends), "unet")
        moments = replace(moments, mean=moments.mean + maker.origin)
    moments = replace(moments, mean=moments.mean.detach().clone())
    others = len(moments.mean) - len(moments.variances)
    unit = math.sqrt(float(moments.variances.sum() + others * moments.remainder) / len(moments.mean)) or 1.0
    settings = (
        student_mlp_settings(len(moments.mean), budget) if kind == "mlp" else unet_settings(shape, budget, on_cpu)
    )
    inherited = teacher.network if isinstance(teacher, Fitted) and isinstance(teacher.network, UNet) else None
    settings = inherited.settings() if inherited else settings | {"labels": len(maker.labels or ())}
    network = build_network(settings, in_units(moments, unit), seed)
    if inherited is not None:
        network.load_state_dict(
            {name: v for name, v in inherited.state_dict().items() if "exit" not in name}, strict=False
        )
    elif paths.labels is not None:
        set_label_offsets(
            network, flat(paths.ends + (maker.origin - moments.mean).float().view(shape)) / unit, paths.labels
        )
    flow_map = FlowMap(network, in_units(moments, unit), seed).to(teacher.device)
    scales = replace(maker.scales, t_min=0.0)
    pauses = [float(maker.times[index]) for index in maker.pauses]
    prior = teacher.prior_moments(scales.t_max)
    student = Student(flow_map, unit, pauses, prior, shape, moments, scales, teacher.transform, teacher.data_dtype)
    student.schema, student.labels, student.pixel_step = teacher.schema, maker.labels, teacher.pixel_step
    return student, replace(pace_of(settings, shape, 1 << 20, on_cpu), slack=0.0, least_gain=0.003)


def _enough(
    maker: PathMaker, first: Paths, pace: Pace, budget: Budget, ranks: Ranks | None, report: Callable[[float], None]
) -> Paths:
    """As many paths as the budget can use, or has time for."""
    wanted: float = _MOST_NUMBERS // first.points[:, 0].numel()
    if budget.steps or budget.open_ended:
        wanted = min(wanted, (budget.steps or _OPEN_ENDED_STEPS) * pace.batch_size / _USES_OF_A_PATH)
    parts, count = [first], len(first.ends)
    while True:
        share = max(count / wanted, budget.elapsed / budget.seconds / _TEACHER_SHARE if budget.seconds else 0)
        if (share if ranks is None else ranks.gather(share).max()) >= 1:
            return Paths.joined(parts)
        report(share)
        parts.append(maker.more(maker.at_once))
        count += len(parts[-1].ends)


class _Leaping(Course):
    """Jumps between stored points of the teacher's paths. The first ``held_out`` paths are never trained on."""

    def __init__(self, student: Student, paths: Paths, pace: Pace, pauses: list[int], held_out: int) -> None:
        self.pace, self.held_out, self._labels, self._rows_at_once = pace, held_out, paths.labels, student.rows_at_once
        offset = (paths.origin - student.moments.mean).float().view(student.event_shape)
        self._points, self._times = paths.points.add_(offset).div_(student.unit), (paths.times / student.unit).float()
        (high, middle, low), last = pauses, len(paths.times) - 1
        used = {(0, last): 8.0, (0, high): 3, (high, last): 1.5, (high, middle): 1.5, (middle, last): 1}
        used |= {(middle, low): 0.7, (low, last): 0.7}
        # These make it a consistency function at the times between.
        shares = {(start, last): 2 / last for start in range(last)} | used
        self._jumps, self._shares = torch.tensor(list(shares)), np.array(list(shares.values())) / sum(shares.values())
        self._examined = torch.tensor([(0, last), (0, high), (high, last)])

    def batches(self, rng: np.random.Generator, count: int) -> Sequence[Batch]:
        size = count * self.pace.batch_size
        rows = torch.from_numpy(rng.integers(self.held_out, self._points.shape[1], size))
        return self._examples(self._jumps[rng.choice(len(self._shares), size, p=self._shares)], rows, count)

    def _examples(self, jumps: Tensor, rows: Tensor, count: int) -> list[Batch]:
        (start, end), rows = jumps.T.to(self._points.device), rows.to(self._points.device)
        labels = None if self._labels is None else self._labels[rows]
        points = self._points[start, rows], self._points[end, rows]
        return split_batches(count, *points, self._times[start], self._times[end], labels)

    def losses(self, network: nn.Module, batch: Batch) -> Tensor:
        x, target, start, end, labels = batch
        assert x is not None and start is not None
        error = (network(x, start, end, labels) - target) / per_sample(FlowMap.reach(start), x)
        return (flat(error).square().mean(1) + _ROBUST_ABOVE**2).sqrt()

    def held_out_losses(self, network: nn.Module) -> Tensor:
        jumps, rows = self._examined.repeat_interleave(self.held_out, 0), torch.arange(self.held_out).repeat(3)
        batches = self._examples(jumps, rows, -(-len(rows) // self._rows_at_once))
        return torch.cat([self.losses(network, batch) for batch in batches]).view(3, -1).mean(0)
