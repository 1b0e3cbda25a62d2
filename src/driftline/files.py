"""Writing files so that a failure or an interruption leaves what was there."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from driftline.errors import InputError


def check_can_write_in(folder: Path, target: Path) -> None:
    """Fail now, rather than after long work, if ``folder`` will not take a new file."""
    if not folder.is_dir():
        raise InputError(f'cannot write "{target}": there is no folder "{folder}"; create it or choose another')
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f'cannot write "{target}": {error.strerror}; choose another place') from error


def check_can_write_file(path: Path) -> None:
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise InputError(f'cannot write "{path}": it is a folder or is read-only; choose another name')
    check_can_write_in(path.resolve().parent, path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to create a file or folder at, which takes the place of ``path`` once it is whole."""
    path = path.resolve()
    draft = path.with_name(f".driftline-{secrets.token_hex(8)}.partial{path.suffix}")
    try:
        yield draft
        if draft.is_file():
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)
