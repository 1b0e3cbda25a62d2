"""diffusers, which is an extra."""

from types import ModuleType

from driftline.errors import InputError


def diffusers(reason: str = "pretrained models need diffusers") -> ModuleType:
    try:
        import diffusers
    except ImportError as error:
        raise InputError(f'{reason}; install it with pip install "driftline[diffusers]"') from error
    return diffusers
