"""The saved-model folder: ``config.json`` and the safetensors file that it names."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from driftline.errors import InputError, ModelFileError
from driftline.files import check_can_write_in, replacing

FORMAT = 1
_CONFIG = "config.json"
_TENSOR_FILE = re.compile(r"tensors-[0-9a-f]{16}\.safetensors")


@dataclass(frozen=True)
class State:
    """All that is saved of a model."""

    settings: dict[str, Any]
    tensors: dict[str, Tensor]

    def group(self, prefix: str) -> dict[str, Tensor]:
        """The tensors named ``prefix.name``, by name."""
        start = f"{prefix}."
        return {name.removeprefix(start): v for name, v in self.tensors.items() if name.startswith(start)}


def grouped(**groups: dict[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of :meth:`State.group`."""
    return {f"{prefix}.{name}": tensor for prefix, group in groups.items() for name, tensor in group.items()}


def check_can_save(folder: Path) -> None:
    """Only a new folder, an empty one or an earlier model may be written to."""
    if not folder.exists():
        check_can_write_in(folder.resolve().parent, folder)
        return
    if not folder.is_dir() or not (_is_blank(folder) or _holds_model(folder)):
        raise InputError(f'cannot save to "{folder}": it exists and is not a model; choose another name')
    check_can_write_in(folder, folder)


def write(folder: Path, state: State) -> None:
    """Save atomically. Replacing ``config.json`` is the one step that switches from the earlier model."""
    check_can_save(folder)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.tensors.items()}
    payload = safetensors.torch.save(tensors)
    config = {"library": "driftline", "format": FORMAT, "model": state.settings}
    checksum = _checksum(config, payload)
    name = _tensor_file(checksum)

    def fill(place: Path) -> None:
        with replacing(place / name) as draft:
            draft.write_bytes(payload)
        with replacing(place / _CONFIG) as draft:
            draft.write_text(json.dumps(config | {"sha256": checksum}, indent=2) + "\n", encoding="utf-8")

    if not folder.exists():
        with replacing(folder) as draft:
            draft.mkdir()
            fill(draft)
        return
    fill(folder)
    for earlier in filter(_is_tensor_file, folder.iterdir()):
        if earlier.name != name:
            earlier.unlink()


def read(folder: Path) -> State:
    if not (folder / _CONFIG).is_file():
        fault = f"it has no {_CONFIG}" if folder.is_dir() else "there is no such folder"
        raise ModelFileError(f'cannot load "{folder}": {fault}; give a folder that `driftline fit` or save wrote')
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{_CONFIG} is not valid JSON") from error
    if not isinstance(config, dict) or config.get("library") != "driftline":
        raise damaged(folder, f"{_CONFIG} does not describe a driftline model")
    if isinstance(config.get("format"), int) and config["format"] > FORMAT:
        raise ModelFileError(
            f'"{folder}" is in format {config["format"]} and this release reads up to {FORMAT}; upgrade driftline'
        )
    checksum = str(config.pop("sha256", ""))
    path = folder / _tensor_file(checksum)
    if not _is_tensor_file(path) or not path.is_file():
        raise damaged(folder, "its tensor file is missing")
    payload = path.read_bytes()
    if _checksum(config, payload) != checksum:
        raise damaged(folder, "its files were cut short or changed after it was saved")
    try:
        # Copied to torch's own alignment, on which the last bit of a matrix product can depend.
        tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(payload).items()}
        return State(config["model"], tensors)
    except (KeyError, safetensors.SafetensorError) as error:
        raise damaged(folder, "its contents cannot be read") from error


def damaged(folder: Path, fault: str) -> ModelFileError:
    return ModelFileError(f'the model "{folder}" is damaged: {fault}; restore it from a copy or fit it again')


def _checksum(config: dict[str, Any], payload: bytes) -> str:
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    digest.update(payload)
    return digest.hexdigest()


def _tensor_file(checksum: str) -> str:
    return f"tensors-{checksum[:16]}.safetensors"


def _is_tensor_file(path: Path) -> bool:
    return _TENSOR_FILE.fullmatch(path.name) is not None


def _holds_model(folder: Path) -> bool:
    """Either file is enough, so that a damaged model can be fitted again in its place."""
    config = folder / _CONFIG
    ours = config.is_file() and b'"library": "driftline"' in config.read_bytes()
    return ours or any(map(_is_tensor_file, folder.iterdir()))


def _is_blank(folder: Path) -> bool:
    """Empty, but for hidden files such as a killed save's draft."""
    return all(entry.name.startswith(".") for entry in folder.iterdir())
