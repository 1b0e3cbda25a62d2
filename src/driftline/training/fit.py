"""``fit``: from data to a trained model."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from driftline.data.gaps import resampled
from driftline.data.schema import Schema
from driftline.data.sources import Source, open_source
from driftline.data.survey import survey_columns, survey_pixels
from driftline.errors import InputError, positive_number
from driftline.identity import fingerprint
from driftline.models.base import Model
from driftline.models.fitted import Fitted
from driftline.models.trained import Space
from driftline.moments import Moments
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
from driftline.training.margins import CALLS, match_margins, sample_count
from driftline.training.objective import Objective
from driftline.training.recipe import Recipe, are_images, class_offsets, network_kind
from driftline.training.times import Quantiles, quantile_function

_IMPUTATIONS = 5


def fit(
    data: Any,
    *,
    labels: object = None,
    kinds: Mapping[Any, str] | Schema | None = None,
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
        data: A data frame, ``(count, *event)`` numbers (also memory-mapped), a ``Dataset``, or the path of a
            file or of a folder of images.
        labels: A class for each row, or the name of the frame's column that holds them.
        kinds: For columns whose kind is not to be inferred: ``"number"``, ``"category"``, ``"date"``,
            ``"date:FORMAT"`` or ``"omit"``. Identifiers and free text are left out, with a warning.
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
        source = open_source(data, labels, device, kinds)
        _warn_of_omissions(source.schema, kinds)
        home, kind = source.sample.device, network_kind(network, source.sample, source.pixel_step is not None)
        mixed, own = uses_bfloat16(precision, home), network if isinstance(network, nn.Module) else None
        settings = kind, steps, seconds, seed, rate, mixed, family_name(noise), loss, isinstance(times, str) and times
        work = fingerprint((source.identity(), settings, own))
        ranks = Ranks.sharing(work, home) if distributed else None
        chosen = resolve_seed(seed) if ranks is None else ranks.seed(resolve_seed(seed))
        if checkpoint is not None and seed is None:
            raise InputError("a run with no seed cannot be repeated, so it cannot resume; give a seed")
        saved = None if checkpoint is None else Checkpoint(checkpoint, work, ranks)
        network_seed, noise_seed = map(int, np.random.SeedSequence(chosen).generate_state(2))

        model, rows, recipe = _untrained(source, kind, own, noise, budget, network_seed)
        model.training = {"rows": source.count, "held_out": 0, "steps": 0, "kept_step": 0}
        model.training |= {"stopped_early": False, "interrupted": False}
        if not model.transform.scale.any():
            return model
        on_drift = loss == "drift" or not noise.affine
        quantiles = quantile_function(times, recipe.scales, recipe.images)
        objective = Objective(
            noise, on_drift, quantiles, weighting, recipe.smoothing, model.event_shape, 1 if recipe.images else 2
        )
        pace = replace(recipe.pace, learning_rate=rate or recipe.pace.learning_rate)
        course = Denoising(model, source, rows, objective, pace, noise_seed)
        model.training["held_out"] = course.held_out
        with progress_bar("fitting", progress) as report:
            closing = 0 if source.schema is None else CALLS * sample_count(len(model.moments.mean)) / course.exam_size
            train(model, model.network, course, Run(budget, noise_seed, mixed, ranks, saved, closing), report)
        if source.schema is not None:
            match_margins(model, source)
    return model


def _warn_of_omissions(schema: Schema | None, kinds: Mapping[Any, str] | Schema | None) -> None:
    """Whoever passes a whole schema has seen them already."""
    if schema is not None and not isinstance(kinds, Schema):
        for name, reason in schema.omitted:
            if name not in (kinds or {}):
                warnings.warn(f'column "{name}" is left out as {reason}; give it a kind to keep it', stacklevel=3)


def _untrained(
    source: Source, kind: str, module: nn.Module | None, noise: Family, budget: Budget, seed: int
) -> tuple[Fitted, Rows, Recipe]:
    sample, shape = source.sample, tuple(source.sample.shape[1:])
    pixels = source.pixel_step is not None or kind == "unet" or (kind == "own" and are_images(sample))
    if (empty := source.empty_cells(sample)) is not None:
        sample = resampled(sample, empty)
    transform = (
        survey_pixels(sample, source.pixel_step is None)
        if pixels
        else survey_columns(sample, source.schema is not None)
    )
    rows = Rows.of(transform, sample, source.sample_labels, empty)
    points = rows.clean(rng := np.random.default_rng(seed), None)
    for _ in range(0 if empty is None else _IMPUTATIONS):
        points = rows.clean(rng, Moments.of_points(points))
    recipe = Recipe.of(points.reshape(-1, *shape), rows.labels, source.count, kind, noise, budget)
    network = build_network(recipe.network | {"labels": len(source.labels or ())}, recipe.moments, seed, module)
    scales = recipe.scales
    if rows.labels is not None:
        network.label_offsets.copy_(class_offsets(points, rows.labels, network.labels + 1))
        scales = scales.for_classes()
    model = Fitted(
        network, recipe.smoothing, noise, Space(shape, recipe.moments, scales, transform, result_dtype(sample))
    )
    model.schema, model.labels, model.pixel_step = source.schema, source.labels, source.pixel_step
    return model, rows, recipe
