"""How many operations a network row needs, and how many the machine can do in a second."""

import timeit
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.ours.networks import Network
from benchmarks.task import Job
from d2ext.config import build
from d2ext.modeling.precision import has_bfloat16

_SIDE = 2048


def matmul_rate(_: Job) -> float:
    """Return the best FLOP/s of a large product, in bfloat16 if the hardware has it."""
    dtype = torch.bfloat16 if has_bfloat16(torch.device("cpu")) else torch.float32
    a, b = torch.randn(2, _SIDE, _SIDE).to(dtype)
    return 2 * _SIDE**3 / min(timeit.repeat(lambda: a @ b, number=1, repeat=8))


def step_flops(network: Network, job: Job) -> float:
    tiles, size = job.load(network.tiles)["images"].shape[:2]
    return _count(network, tiles * network.views, size, backward=True)


def prediction_flops(network: Network, job: Job) -> float:
    return _count(network, 1, job.load(network.tiles)["images"].shape[1], backward=False)


def _count(network: Network, tiles: int, size: int, *, backward: bool) -> float:
    """Count the convolutions and matrix products of the eager float32 module.

    It is in training mode, so that no fused kernel hides any, and on the meta device, where
    counting takes no time.
    """
    detector = build(network.config().model).to("meta").train()
    # Autocast refuses the meta device, even to be switched off.
    with patch("torch.autocast"), FlopCounterMode(display=False) as counter:
        boxes, scores, _ = detector.candidates(torch.empty(tiles, 3, size, size, device="meta"))
        if backward:
            (boxes.sum() + scores.sum()).backward()
    return counter.get_total_flops()
