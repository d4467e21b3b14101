"""The optimizer, its learning rate, and the guard against steps that are not finite."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain, compress
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import nn

from d2ext.engine.clock import Clock
from d2ext.engine.student import Student
from d2ext.errors import TrainingError
from d2ext.modeling.losses import mean_over_ranks

logger = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 10


def adamw(
    *,
    model: nn.Module,
    lr: float,
    weight_decay: float,
    lr_factors: Mapping[str, float] | None = None,
    decay_vectors: bool = True,
) -> torch.optim.Optimizer:
    """Build AdamW.

    Args:
        lr_factors: Multiplies the rate of parameters whose name contains the key.
        decay_vectors: Whether biases and norm layers decay too.
    """
    groups, trainable = defaultdict(list), defaultdict(list)
    for name, parameter in model.named_parameters():
        factor = next((f for key, f in (lr_factors or {}).items() if key in name), 1.0)
        group = factor, weight_decay * (decay_vectors or parameter.ndim > 1)
        trainable[group].append(parameter.requires_grad)
        if parameter.requires_grad:
            groups[group].append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": p, "lr": lr * f, "weight_decay": decay} for (f, decay), p in groups.items()],
        fused=True,
    )

    def drop_frozen(_: object, state: dict[str, Any]) -> None:
        """Migrate a checkpoint in which the layers that are frozen now still trained."""
        if [len(g["params"]) for g in state["param_groups"]] == list(map(len, trainable.values())):
            saved = dict(zip(trainable, state["param_groups"], strict=True))
            kept = {g: list(compress(saved[g]["params"], trainable[g])) for g in groups}
            state["param_groups"] = [saved[g] | {"params": kept[g]} for g in groups]
            indices = set(chain(*kept.values()))
            state["state"] = {i: s for i, s in state["state"].items() if i in indices}

    optimizer.register_load_state_dict_pre_hook(drop_frozen)
    return optimizer


class Solver(HookBase):
    """Sets the learning rate by progress, and clips the gradients or skips the step.

    Args:
        multiplier: An fvcore `ParamScheduler`, or any function on [0, 1).
        max_norm: Limit of the norm of all gradients together.
    """

    def __init__(
        self,
        *,
        student: Student,
        optimizer: torch.optim.Optimizer,
        multiplier: Callable[[float], float],
        max_norm: float,
        clock: Clock,
    ) -> None:
        self._student, self._optimizer, self._clock = student, optimizer, clock
        self._multiplier, self._max_norm = multiplier, max_norm
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._skipped_in_a_row = 0
        optimizer.register_step_pre_hook(self._check_gradients)

    def before_step(self) -> None:
        factor = self._multiplier(self._clock.progress)
        for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor
        self.trainer.storage.put_scalar("lr", max(self._base_rates) * factor, smoothing_hint=False)
        # A forward pass that overflows also spoils the running statistics of batch norms.
        self._buffers = [(buffer, buffer.clone()) for buffer in self._student.buffers()]

    def _check_gradients(self, *_: object) -> None:
        norm = nn.utils.clip_grad_norm_(self._parameters, self._max_norm, foreach=True)
        finite = {**self._student.finite, "the gradient": norm.isfinite()}
        if not mean_over_ranks(~torch.stack(list(finite.values())).all()):
            self._skipped_in_a_row = 0
            self.trainer.storage.put_scalar("gradient_norm", float(norm))
            return
        self._optimizer.zero_grad()  # parameters without a gradient are left alone
        for buffer, before in self._buffers:
            buffer.copy_(before)
        self._skipped_in_a_row += 1
        culprits = ", ".join(name for name, ok in finite.items() if not ok) or "another process"
        if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise TrainingError(
                f"Stopped at step {self._clock.step}: {culprits} was not finite "
                f"{self._skipped_in_a_row} times in a row. Lower optimizer.lr, or set "
                "train.amp=False. The last checkpoint and the best model are kept."
            )
        logger.warning(f"Skipped step {self._clock.step}: {culprits} was not finite.")

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_in_a_row": self._skipped_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skipped_in_a_row = state["skipped_in_a_row"]
