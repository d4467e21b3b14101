"""SS-OWFormer's alignment of queries: between two views, and with the frozen model."""

import torch
from torch import Tensor, nn

_OFF_DIAGONAL = 0.005
_FROZEN_SHARE = 1 / 8


def correlation_loss(first: Tensor, second: Tensor) -> Tensor:
    """Ask each channel of (..., Q, C) queries to agree with its twin, and with no other channel.

    Returns:
        (...) losses.
    """
    first, second = (
        (x - x.mean(dim=-2, keepdim=True))
        / (x.var(dim=-2, correction=0, keepdim=True) + 1e-5).sqrt()
        for x in (first, second)
    )
    correlation = first.mT @ second / first.shape[-2]
    diagonal = correlation.diagonal(dim1=-2, dim2=-1)
    others = correlation.square().sum(dim=(-2, -1)) - diagonal.square().sum(dim=-1)
    return 0.1 * ((diagonal - 1).square().sum(dim=-1) + _OFF_DIAGONAL * others)


class Alignment(nn.Module):
    """Holds the mapping network, which only training needs.

    As in SS-OWFormer's code, it maps current queries to frozen ones; the paper has it reversed.
    """

    def __init__(self, *, channels: int, weight: float = 0.1) -> None:
        super().__init__()
        self.weight = weight
        self.mapping = nn.Sequential(
            nn.Linear(channels, channels),
            nn.LayerNorm(channels),
            nn.ReLU(),
            nn.Linear(channels, channels),
        )

    def forward(
        self, weak: Tensor, strong: Tensor, frozen_weak: Tensor, frozen_strong: Tensor
    ) -> Tensor:
        """Take the student's (N, B, Q, C) embeddings, and the frozen model's last (B, Q, C)."""
        between_views = correlation_loss(weak, strong).sum()
        mapped = self.mapping(torch.stack([weak[-1], strong[-1]]))
        with_frozen = correlation_loss(mapped, torch.stack([frozen_weak, frozen_strong])).sum()
        return self.weight * (between_views + _FROZEN_SHARE * with_frozen)
