"""``fit``: from data to a trained model."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from driftline.data.sources import Source, open_source
from driftline.data.survey import survey_columns, survey_pixels
from driftline.errors import InputError, positive_number
from driftline.identity import fingerprint
from driftline.models.base import Model
from driftline.models.fitted import Fitted
from driftline.nets.base import Network
from driftline.nets.catalog import build_network
from driftline.noise import Family
from driftline.noise.standard import check_family, family_name
from driftline.progress import progress_bar
from driftline.random import resolve_seed
from driftline.ranks import Ranks
from driftline.tensors import result_dtype
from driftline.training.budget import Budget
from driftline.training.checkpoint import Checkpoint
from driftline.training.denoising import Denoising, Rows
from driftline.training.loop import Run, train, uses_bfloat16
from driftline.training.objective import Objective
from driftline.training.recipe import Recipe, are_images, network_kind
from driftline.training.times import Quantiles, quantile_function


def fit(
    data: Any,
    *,
    labels: object = None,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int | None = 0,
    network: Literal["mlp", "unet"] | nn.Module | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    precision: str = "auto",
    learning_rate: float | None = None,
    distributed: bool = True,
    noise: Family = Model.noise,
    loss: Literal["denoiser", "drift"] | None = None,
    times: str | Distribution | Quantiles | None = None,
    weighting: Callable[[Tensor], Tensor] | None = None,
    progress: bool | None = None,
) -> Fitted:
    """Train a denoiser on ``data``, with every setting derived from the data.

    Some rows are held out. With no budget the fit ends when they stop improving, and with one it ends early if the
    network starts to memorise the others. Ctrl-C returns the best model so far.

    Args:
        data: A data frame, ``(count, *event)`` numbers (also memory-mapped), a ``Dataset``, or a folder of images.
        labels: A class for each row, or the name of the frame's column that holds them.
        seconds: The time that this call may take.
        steps: The most gradient steps. Without ``seconds``, the same seed gives the same model.
        network: By default a U-Net for images and an MLP otherwise. Your own ``module(x, t)``, or
            ``module(x, t, label)``, is copied; its input and its output have the shape of a row and unit size.
        checkpoint: A folder that is kept up to date as a model, and from which the same call resumes.
        device: Where to train; by default, where the data is.
        precision: ``"full"``, ``"mixed"``, or ``"auto"``, which trains in bfloat16 where the device has it.
        learning_rate: The peak rate, in place of the derived one.
        distributed: Whether the processes of ``torchrun``, which must all make this call, train together.
        noise: Any family; it acts on the standardised data.
        loss: Whose squared error to minimise. The default is the denoiser's, if that determines the flow.
        times: The distribution of ``t``: a name, a torch distribution with an ``icdf``, or a quantile function.
        weighting: The weight of that error, as a function of ``t``.
        progress: Whether to show a bar on standard error. By default, only in a terminal or a notebook.
    """
    budget = Budget.of(steps, seconds)
    check_family(noise)
    if loss not in (None, "denoiser", "drift"):
        raise InputError(f'loss is {loss!r}; choose "denoiser" or "drift"')
    if loss == "denoiser" and not noise.affine:
        raise InputError('loss is "denoiser", which does not determine the flow of this noise; use "drift"')
    rate = None if learning_rate is None else positive_number(learning_rate, "learning_rate")

    with torch.inference_mode(False), torch.enable_grad():
        source = open_source(data, labels, device)
        home, kind = source.sample.device, network_kind(network, source.sample, source.pixel_step is not None)
        mixed, own = uses_bfloat16(precision, home), network if isinstance(network, nn.Module) else None
        settings = kind, steps, seconds, seed, rate, mixed, family_name(noise), loss, isinstance(times, str) and times
        work = fingerprint((source.identity(), settings, own), own.parameters() if own and checkpoint is None else ())
        ranks = Ranks.sharing(work, home) if distributed else None
        chosen = resolve_seed(seed) if ranks is None else ranks.seed(resolve_seed(seed))
        if checkpoint is not None and seed is None:
            raise InputError("a run with no seed cannot be repeated, so it cannot resume; give a seed")
        saved = None if checkpoint is None else Checkpoint(checkpoint, work)
        network_seed, noise_seed = map(int, np.random.SeedSequence(chosen).generate_state(2))

        model, rows, recipe = _untrained(source, kind, own, noise, budget, network_seed)
        model.training = {"rows": source.count, "held_out": 0, "steps": 0, "kept_step": 0}
        model.training |= {"stopped_early": False, "interrupted": False}
        if not model.transform.scale.any():
            return model
        on_drift, quantiles = loss == "drift" or not noise.affine, quantile_function(times, recipe.scales)
        objective = Objective(noise, on_drift, quantiles, weighting, recipe.smoothing, model.event_shape)
        pace = replace(recipe.pace, learning_rate=rate or recipe.pace.learning_rate)
        course = Denoising(model, source, rows, objective, pace, noise_seed)
        model.training["held_out"] = course.held_out
        with progress_bar("fitting", progress) as report:
            train(model, model.network, course, Run(budget, noise_seed, mixed, ranks, saved), report)
    return model


def _untrained(
    source: Source, kind: str, module: nn.Module | None, noise: Family, budget: Budget, seed: int
) -> tuple[Fitted, Rows, Recipe]:
    sample, shape = source.sample, tuple(source.sample.shape[1:])
    pixels = source.pixel_step is not None or kind == "unet" or (kind == "own" and are_images(sample))
    transform = survey_pixels(sample) if pixels else survey_columns(sample, source.schema is not None)
    rows = Rows.of(transform, sample, source.sample_labels)
    points = rows.clean(np.random.default_rng(seed))
    recipe = Recipe.of(points.reshape(-1, *shape), source.count, kind, noise, budget)
    network = build_network(recipe.network | {"labels": len(source.labels or ())}, recipe.moments, seed, module)
    scales = recipe.scales
    if rows.labels is not None:
        set_label_offsets(network, points, rows.labels)
        scales = scales.for_classes()
    model = Fitted(network, recipe.smoothing, noise, shape, recipe.moments, scales, transform, result_dtype(sample))
    model.schema, model.labels, model.pixel_step = source.schema, source.labels, source.pixel_step
    return model, rows, recipe


def set_label_offsets(network: Network, points: Tensor, labels: Tensor) -> None:
    """Each class's mean, less that of all flat ``points``."""
    counts = labels.bincount(minlength=network.labels + 1).clamp(min=1)
    # On the CPU the sum has a fixed order.
    sums = torch.zeros(network.label_offsets.shape).float().index_add_(0, labels.cpu(), (points - network.mean).cpu())
    network.label_offsets.copy_(sums.to(points.device) / counts[:, None])
