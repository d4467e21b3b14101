"""The forward pass of timm's plain ResNets, on a choice of arithmetic."""

import re
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from d2ext.modeling.folding import conv_and_norm

Activation = TypeVar("Activation")


class Layers(Protocol[Activation]):
    """What a ResNet is made of. A `backbone` is a `TimmBackbone`."""

    def stem(self, backbone: Any, images: Tensor) -> Activation:
        """The first convolution, its norm and ReLU."""
        ...

    def pool(self, backbone: Any, x: Activation) -> Activation: ...

    def conv(
        self,
        conv: nn.Conv2d,
        norm: nn.BatchNorm2d,
        x: Activation,
        *,
        shortcut: Activation | None = None,
        relu: bool = True,
    ) -> Activation:
        """Convolve, normalize, add the shortcut, which may be overwritten, and rectify."""
        ...

    def output(self, x: Activation) -> Tensor: ...


class FoldedLayers:
    """Floating point, with the norms folded wherever their statistics are fixed."""

    def stem(self, backbone: Any, images: Tensor) -> Tensor:
        return self.conv(backbone.body.conv1, backbone.body.bn1, backbone.normalize(images))

    def pool(self, backbone: Any, x: Tensor) -> Tensor:
        return backbone.body.maxpool(x)

    def conv(
        self,
        conv: nn.Conv2d,
        norm: nn.BatchNorm2d,
        x: Tensor,
        *,
        shortcut: Tensor | None = None,
        relu: bool = True,
    ) -> Tensor:
        x = conv_and_norm(conv, norm, x)
        x = x if shortcut is None else x.add_(shortcut)
        return x.relu_() if relu else x

    def output(self, x: Tensor) -> Tensor:
        return x


def is_plain_resnet(name: str) -> bool:
    return re.fullmatch(r"resnet(18|34|50|101|152)(\..*)?", name) is not None


def resnet_features(backbone: Any, images: Tensor, layers: Layers[Activation]) -> list[Tensor]:
    """Compute what timm's `features_only` form of the network does."""
    x = layers.stem(backbone, images)
    features = []
    for name, stage in backbone.body.items():
        if name == "maxpool":
            x = layers.pool(backbone, x)
        elif name.startswith("layer"):
            for block in stage:
                x = _residual_block(block, x, layers)
        if name in backbone.body.return_layers:
            features.append(layers.output(x))
    return features


def _residual_block(block: Any, x: Activation, layers: Layers[Activation]) -> Activation:
    shortcut = x
    if block.downsample is not None:
        shortcut = layers.conv(block.downsample[0], block.downsample[1], x, relu=False)
    x = layers.conv(block.conv1, block.bn1, x)
    if hasattr(block, "conv3"):
        x = layers.conv(block.conv2, block.bn2, x)
        return layers.conv(block.conv3, block.bn3, x, shortcut=shortcut)
    return layers.conv(block.conv2, block.bn2, x, shortcut=shortcut)
