"""The layouts in which arrays hold images."""

from torch import Tensor

_MOST_COLOURS = 4


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] <= _MOST_COLOURS < shape[0]


def image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """``(channels, height, width)`` of an event that is that, ``(height, width)`` or ``(height, width, colours)``."""
    return (1, *shape) if len(shape) == 2 else (shape[2], *shape[:2]) if has_channels_last(shape) else shape


def channels_first(x: Tensor) -> Tensor:
    """A batch of such events as ``(batch, channels, height, width)``."""
    return x[:, None] if x.ndim == 3 else x.movedim(3, 1) if has_channels_last(x.shape[1:]) else x


def laid_out(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse of :func:`channels_first`."""
    return images[:, 0] if len(shape) == 2 else images.movedim(1, 3) if has_channels_last(shape) else images
