"""Any timm network as a Detectron2 backbone."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import timm
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from d2ext.errors import InputError
from d2ext.modeling.resnet import FoldedLayers, Layers, is_plain_resnet, resnet_features


class TimmBackbone(Backbone):
    """Takes RGB values from 0 to 255, and normalizes them as the pretrained weights expect.

    Features are named by their stride, as Detectron2's ResNet names them: "res3" has stride 8.

    Args:
        name: A timm model, such as "resnet18.tv_in1k".
        strides: Those of the features to return.
        pretrained: Whether to start from the published weights, which timm downloads once.
        weights: A local copy of those weights, to use instead of downloading.
        frozen_stride: The layers up to the last feature of this stride do not train. 0 trains all.
        frozen_norm: Whether batch normalization keeps its pretrained statistics.

    Attributes:
        layers: The arithmetic that a plain ResNet runs on. Other networks run as timm has them.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        name: str,
        strides: Sequence[int] = (8, 16, 32),
        pretrained: bool = False,
        weights: str | None = None,
        frozen_stride: int = 0,
        frozen_norm: bool = False,
    ) -> None:
        super().__init__()
        self.body = _create(name, strides, pretrained, weights)
        self._frozen_norm = frozen_norm
        self.layers: Layers[Any] | None = FoldedLayers() if is_plain_resnet(name) else None
        info = self.body.feature_info
        self._shapes = {
            f"res{stride.bit_length() - 1}": ShapeSpec(channels=channels, stride=stride)
            for channels, stride in zip(info.channels(), info.reduction(), strict=True)
        }
        for statistic in ("mean", "std"):
            values = 255 * torch.tensor(self.body.pretrained_cfg[statistic]).view(3, 1, 1)
            self.register_buffer(f"pixel_{statistic}", values)
        early = [f["module"] for f in info.info if f["reduction"] <= frozen_stride]
        self._frozen = _modules_up_to(self.body, early[-1]) if early else []
        for child in self._frozen:
            self.body.get_submodule(child).requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if self.layers is None:
            features = self.body(self.normalize(images))
        else:
            features = resnet_features(self, images, self.layers)
        return dict(zip(self._shapes, features, strict=True))

    def normalize(self, images: Tensor) -> Tensor:
        normalized = (images - self.pixel_mean) / self.pixel_std
        return normalized.contiguous(memory_format=torch.channels_last)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return dict(self._shapes)

    def train(self, mode: bool = True) -> Self:
        # Frozen in place: swapping in Detectron2's FrozenBatchNorm2d would drop the activation
        # that timm fuses into some norm layers.
        super().train(mode)
        for child in self._frozen:
            self.body.get_submodule(child).eval()
        if self._frozen_norm:
            for module in self.body.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self


def _modules_up_to(body: nn.Module, feature: str) -> list[str]:
    """Return the names of the feature's module, and of those that are done before it."""
    names = [name for name, _ in body.named_modules() if name]
    # timm flattens the top level of most networks, and renames "stages.0" to "stages_0".
    last = feature if feature in names else feature.replace(".", "_", 1)
    return [name for name in names[: names.index(last) + 1] if not last.startswith(f"{name}.")]


def _create(name: str, strides: Sequence[int], pretrained: bool, weights: str | None) -> Any:
    # A name with a source prefix would make timm read a remote or local configuration.
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"{name} is not a timm model. See timm.list_models().")
    if weights and not Path(weights).is_file():
        raise InputError(f"{weights}: no such file of backbone weights. Check the path.")
    skeleton: Any = timm.create_model(name, features_only=True)
    available = skeleton.feature_info.reduction()
    if not set(strides) <= set(available):
        raise ValueError(f"{name} has features of strides {available}, not {list(strides)}.")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return timm.create_model(
            name,
            features_only=True,
            out_indices=[available.index(stride) for stride in strides],
            pretrained=pretrained or bool(weights),
            pretrained_cfg_overlay={"file": weights} if weights else None,
        )
    except Exception as error:  # downloads and weight files fail in each library's own way
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{weights or name}: cannot load these pretrained weights for {name} ({cause}). "
            "Check the network, or set backbone.weights to the right local file."
        ) from error
