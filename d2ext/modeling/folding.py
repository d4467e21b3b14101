"""Folding a batch norm with fixed statistics into the convolution before it."""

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
    return F.conv2d(x, *folded(conv, norm), conv.stride, conv.padding, conv.dilation, conv.groups)


def folded(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of one convolution that does the work of both."""
    assert conv.bias is None and norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
