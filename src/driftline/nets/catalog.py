"""Networks from their settings."""

from typing import Any

from torch import nn

from driftline.moments import Moments
from driftline.nets.base import Network
from driftline.nets.mlp import MLP, Architecture
from driftline.nets.own import Own
from driftline.nets.unet import UNet, UNetArchitecture
from driftline.tensors import with_tuples


def build_network(
    settings: dict[str, Any], moments: Moments, seed: int = 0, module: nn.Module | None = None
) -> Network:
    """An untrained network, on the device of ``moments``. The kind ``"own"`` needs its ``module``."""
    sizes = with_tuples(settings)
    network: Network
    match sizes.pop("kind"):
        case "mlp":
            network = MLP(Architecture(**sizes), moments, seed)
        case "unet":
            network = UNet(UNetArchitecture(**sizes), moments, seed)
        case "own" if module is not None:
            network = Own(module, moments, **sizes)
        case kind:
            raise KeyError(kind)
    return network.to(moments.mean.device)
