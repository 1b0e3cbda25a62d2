"""What ``fit`` and ``distill`` share: their options, and a checkpoint beside the output."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from driftline.cli.options import chosen_device
from driftline.cli.output import ranks_writing, say
from driftline.errors import InputError

if TYPE_CHECKING:
    import torch

    from driftline.models.trained import Trained

ModelOutput = Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The folder to save the model in.")]
Seconds = Annotated[
    float | None, typer.Option(metavar="S", help="The most time to train for. [default: while it improves]")
]
Steps = Annotated[int | None, typer.Option(min=1, metavar="N", help="The most steps to train for.")]
Checkpoint = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Where an unfinished run is kept, to resume. [default: MODEL.checkpoint]"),
]
TrainingPrecision = Annotated[
    str, typer.Option("--precision", metavar="P", help="full, mixed, or auto: bfloat16 where the device has it.")
]


class Interrupted(Exception):
    """Ctrl-C ended a run; the message says what was kept."""


def train_and_save(
    train: Callable[[Path, "torch.device"], "Trained"], output: Path, checkpoint: Path | None, device: str | None
) -> None:
    from driftline import storage
    from driftline.training.loop import InterruptedWarning

    folder = checkpoint or output.resolve().with_name(f"{output.resolve().name}.checkpoint")
    if folder.resolve() == output.resolve():
        raise InputError("--checkpoint is the output folder; choose another, so that a failed run cannot spoil it")
    if storage.holds_model(folder):
        say(f"Resuming from {folder}.")
    with warnings.catch_warnings(action="ignore", category=InterruptedWarning):
        model = train(folder, chosen_device(device))
    done, ranks = model.training, ranks_writing(output, model.device)
    writes = ranks is None or ranks.rank == 0
    # A model cut short never replaces a finished one.
    saves = not done["interrupted"] or not storage.holds_model(output)
    if saves and writes:
        model.save(output)
    if done["interrupted"]:
        kept = f"is in {output}" if saves else f"is in {folder}, and {output} is unchanged"
        raise Interrupted(
            f"interrupted at step {done['steps']:,}; the best model so far {kept}; repeat the command to resume"
        )
    if writes:
        storage.remove(folder)
    ending = ", then stopped because held-out rows no longer improved" if done["stopped_early"] else ""
    say(
        f"Saved {output}. Trained for {done['steps']:,} steps on {done['rows']:,} rows, "
        f"{done['held_out']:,} of them held out{ending}."
    )
