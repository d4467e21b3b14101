"""Losses and normalizers that both projects use."""

import torch.distributed as dist
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor


def quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy with soft targets, weighted by the squared error."""
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (logits.sigmoid() - targets).square() * entropy


def mean_over_ranks(counts: Tensor) -> Tensor:
    """Average normalizers over all processes, so that a rank without objects weighs nothing."""
    counts = counts.detach().float() / comm.get_world_size()
    if comm.get_world_size() > 1:
        dist.all_reduce(counts)
    return counts
