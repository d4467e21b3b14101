"""Opening a stored model for prediction."""

from pathlib import Path

from d2ext.inference.card import read_card
from d2ext.inference.predictor import Predictor


def load_model(path: str | Path, *, device: str | None = None) -> Predictor:
    """Open a model folder. Without `device`, it runs on a GPU if there is one."""
    path = Path(path)
    read_card(path)  # fails before the slow imports
    from d2ext.inference.store import load_detector
    from d2ext.inference.torch_network import TorchNetwork
    from d2ext.modeling.precision import pick_device

    detector, card = load_detector(path)
    return Predictor(TorchNetwork(detector.to(pick_device(device))), card)
