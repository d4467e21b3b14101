"""A ResNet backbone on 8-bit integers, for prediction on CPUs.

It calls the oneDNN operators that `torch.compile` emits for quantized models, without the minute
of compiling.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from d2ext.errors import InputError
from d2ext.modeling.backbone import TimmBackbone
from d2ext.modeling.detector import Detector
from d2ext.modeling.folding import folded
from d2ext.modeling.precision import fast_precision, has_bfloat16
from d2ext.modeling.resnet import FoldedLayers

_HEADROOM = 1.1  # for activations above those that were measured


def measure_ranges(detector: Detector, batches: Iterable[Tensor]) -> dict[str, float]:
    """Return each backbone layer's largest output on these images. Only plain ResNets have any."""
    backbone = _resnet(detector)
    if backbone is None:
        return {}
    layers, was_training, recorder = backbone.layers, backbone.training, _Recorder()
    backbone.eval().layers = recorder
    with torch.no_grad(), fast_precision(detector.device):
        for images in batches:
            backbone(images.to(detector.device))
    backbone.train(was_training).layers = layers
    return {name: recorder.peaks[m] for name, m in backbone.named_modules() if m in recorder.peaks}


def use_int8(detector: Detector, ranges: Mapping[str, float]) -> None:
    """Switch the backbone over for good. It no longer follows changes to its weights."""
    backbone = _resnet(detector)
    convs = backbone.named_modules() if backbone else ()
    peaks = {m: ranges.get(name) for name, m in convs if isinstance(m, nn.Conv2d)}
    if backbone is None or not all(isinstance(p, int | float) and p >= 0 for p in peaks.values()):
        raise InputError("The model's activation_ranges do not fit it. Copy the model again.")
    backbone.layers = _Int8Layers(peaks)


def _resnet(detector: Detector) -> TimmBackbone | None:
    return next((m for m in detector.modules() if isinstance(m, TimmBackbone) and m.layers), None)


class _Recorder(FoldedLayers):
    def __init__(self) -> None:
        self.peaks: dict[nn.Module, float] = {}

    def conv(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor, **options: Any) -> Tensor:
        x = super().conv(conv, norm, x, **options)
        self.peaks[conv] = max(float(x.amax()), -float(x.amin()), self.peaks.get(conv, 0.0))
        return x


class _Quantized(NamedTuple):
    """Stands for (values - zero) * step."""

    values: Tensor  # uint8
    step: float
    zero: int


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights in whole steps, and each output channel's step."""
    steps = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-12) / 127
    return (weight / steps[:, None, None, None]).round(), steps


class _Kernel:
    """A convolution whose weights have one step per output channel."""

    def __init__(self, conv: nn.Conv2d, weight: Tensor, padding: Any, x: _Quantized) -> None:
        rounded, steps = _rounded(weight)
        self.geometry = conv.stride, padding, conv.dilation, conv.groups
        packed = torch.ops.onednn.qconv_prepack(
            rounded.to(torch.int8).contiguous(), steps, x.step, x.zero, *self.geometry
        )
        self.weights = packed, steps, torch.zeros_like(steps, dtype=torch.long)


class _Int8Layers:
    def __init__(self, peaks: Mapping[Any, Any]) -> None:
        self._peaks = peaks
        self._kernels: dict[nn.Conv2d, tuple[_Kernel, Tensor]] = {}

    def stem(self, backbone: TimmBackbone, images: Tensor) -> _Quantized:
        # The pixels go in as they are: the weights take over normalizing, and the rim the padding.
        conv, mean = backbone.body.conv1, backbone.pixel_mean
        (batch, _, height, width), rim = images.shape, conv.padding[0]
        pixels = mean.round().byte().flatten().repeat(batch, height + 2 * rim, width + 2 * rim, 1)
        x = _Quantized(pixels.permute(0, 3, 1, 2), 1.0, 0)
        x.values[:, :, rim:-rim, rim:-rim] = images
        if conv not in self._kernels:
            weight, bias = folded(conv, backbone.body.bn1)
            weight = weight / backbone.pixel_std
            rounded, steps = _rounded(weight)
            bias = bias - (rounded * steps[:, None, None, None] * mean).sum(dim=(1, 2, 3))
            self._kernels[conv] = _Kernel(conv, weight, (0, 0), x), bias
        return self.conv(conv, backbone.body.bn1, x)

    def pool(self, backbone: TimmBackbone, x: _Quantized) -> _Quantized:
        # PyTorch's own 3x3 pooling refuses large images of bytes.
        values = x.values
        for _ in range(2):
            pooled = torch.maximum(values[:, :, ::2], values[:, :, 1::2])
            torch.maximum(pooled[:, :, 1:], values[:, :, 1:-1:2], out=pooled[:, :, 1:])
            values = pooled.mT
        return x._replace(values=values)

    def conv(
        self,
        conv: nn.Conv2d,
        norm: nn.BatchNorm2d,
        x: _Quantized,
        *,
        shortcut: _Quantized | None = None,
        relu: bool = True,
    ) -> _Quantized:
        if conv not in self._kernels:
            weight, bias = folded(conv, norm)
            self._kernels[conv] = _Kernel(conv, weight, conv.padding, x), bias
        kernel, bias = self._kernels[conv]
        zero = 0 if relu else 128
        step = max(self._peaks[conv] * _HEADROOM, 1e-6) / (255 - zero)
        output = (bias, *kernel.geometry, step, zero, None)
        activation: Any = ("relu" if relu else "none", [], "")
        if shortcut is None:
            values = torch.ops.onednn.qconv_pointwise(*x, *kernel.weights, *output, *activation)
        else:
            addition = (shortcut.step, shortcut.zero, "sum", 1.0)
            values = torch.ops.onednn.qconv2d_pointwise.binary(
                *x, *kernel.weights, shortcut.values, *output, *addition, *activation
            )
        return _Quantized(values, step, zero)

    def output(self, x: _Quantized) -> Tensor:
        dtype = torch.bfloat16 if has_bfloat16(x.values.device) else torch.float
        return x.values.to(dtype) * x.step
