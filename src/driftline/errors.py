"""The errors that driftline raises, and checks of plain arguments."""

import math
from numbers import Integral, Real


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause and the remedy."""


class ModelFileError(InputError):
    """A saved model is missing, damaged, or from a later release."""


class DivergenceError(InputError):
    """Training blew up. Nothing has been saved since it began to."""


def whole_number(value: object, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; give a whole number of {least} or more")
    return int(value)


def positive_number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}; give a finite number above 0")
    return float(value)
