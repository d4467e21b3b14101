"""The small networks that read classes and boxes from embeddings."""

import math

from torch import nn

PRIOR_LOGIT = math.log(0.01 / 0.99)


def class_head(channels: int, outputs: int) -> nn.Linear:
    """One sigmoid per output, starting at 1%."""
    head = nn.Linear(channels, outputs)
    nn.init.constant_(head.bias, PRIOR_LOGIT)
    return head


def box_head(channels: int) -> nn.Sequential:
    """Three layers that start by changing nothing."""
    last = nn.Linear(channels, 4)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(
        nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, channels), nn.ReLU(), last
    )
