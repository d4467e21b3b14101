"""Folding a batch norm with fixed statistics into the convolution before it."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv_and_norm(conv: nn.Conv2d, norm: nn.Module, x: Tensor) -> Tensor:
    """Return `norm(conv(x))`, with the same gradients, for a convolution without a bias.

    Scaling the weights is cheaper than scaling the output wherever the output is the larger.
    """
    if (
        type(norm) is not nn.BatchNorm2d
        or norm.training
        or torch.compiler.is_exporting()  # ONNX Runtime folds by itself
        or x[:, 0, :: conv.stride[0], :: conv.stride[1]].numel() < conv.weight[0].numel()
    ):
        return norm(conv(x))
    assert conv.bias is None and norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
    return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def is_plain_resnet(name: str) -> bool:
    return re.fullmatch(r"resnet(18|34|50|101|152)(\..*)?", name) is not None


def resnet_features(body: Any, x: Tensor) -> list[Tensor]:
    """Compute what timm's `features_only` form of a plain ResNet does, with folded norms."""
    x = conv_and_norm(body.conv1, body.bn1, x).relu_()
    features = {"act1": x}
    for name, stage in body.items():
        if name == "maxpool":
            x = stage(x)
        elif name.startswith("layer"):
            for block in stage:
                x = features[name] = _residual_block(block, x)
    return [features[name] for name in body.return_layers]


def _residual_block(block: Any, x: Tensor) -> Tensor:
    shortcut = x
    if block.downsample is not None:
        shortcut = conv_and_norm(block.downsample[0], block.downsample[1], x)
    x = conv_and_norm(block.conv1, block.bn1, x).relu_()
    x = conv_and_norm(block.conv2, block.bn2, x)
    if hasattr(block, "conv3"):
        x = conv_and_norm(block.conv3, block.bn3, x.relu_())
    return x.add_(shortcut).relu_()
