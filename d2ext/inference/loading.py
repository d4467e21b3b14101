"""Opening a stored model for prediction."""

from dataclasses import replace
from pathlib import Path

from d2ext.inference.card import ModelCard, read_card
from d2ext.inference.predictor import Network, Predictor
from d2ext.inference.tta import AugmentedNetwork


def load_model(
    path: str | Path,
    *,
    device: str | None = None,
    float32: bool = False,
    tta: bool = False,
    resolution: float | None = None,
    scale: float | None = None,
) -> Predictor:
    """Open a model folder, or a file that `d2ext export` wrote.

    Args:
        device: "cpu" or "cuda". By default, a GPU if there is one.
        float32: Do not use bfloat16 where the hardware has it. An exported model never does.
        tta: Average over flips and quarter turns, which takes eight times as long.
        resolution: Meters per pixel of the training images, if the model does not know.
        scale: Resample all images by this factor, whatever their ground resolution.
    """
    network, card = _load_folder(Path(path), device, float32)
    tiling = card.tiling
    if resolution is not None:
        tiling = replace(tiling, resolution=resolution / tiling.scale)
    if scale is not None:
        tiling = replace(tiling, scale=scale, resolution=None)
    card = replace(card, tiling=tiling)
    return Predictor(AugmentedNetwork(network, card) if tta else network, card)


def _load_folder(path: Path, device: str | None, float32: bool) -> tuple[Network, ModelCard]:
    read_card(path)  # fails before the slow imports
    from d2ext.inference.store import load_detector
    from d2ext.inference.torch_network import TorchNetwork
    from d2ext.modeling.precision import pick_device

    detector, card = load_detector(path)
    return TorchNetwork(detector.to(pick_device(device)), amp=not float32), card
