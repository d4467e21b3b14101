"""The seams between the trainer and a method."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

from torch import Tensor, nn

from d2ext.data.views import LabeledViews

Pseudo = TypeVar("Pseudo")
Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class Losses:
    """Weighted scalar losses by name, and figures that are only logged.

    The trainer ramps up the unsupervised ones. It watches the statistics "pseudo/count", per
    crop, and "pseudo/share", of all that could have been selected.
    """

    supervised: Mapping[str, Tensor]
    unsupervised: Mapping[str, Tensor] = field(default_factory=dict)
    statistics: Mapping[str, Tensor] = field(default_factory=dict)


class Teacher(nn.Module, Generic[Network]):
    """Copies of the detector that get no gradients, and never enter training mode.

    Attributes:
        detector: Follows the student through a `TeacherUpdate`.
        frozen: If kept, the student as it was when burn-in ended.
    """

    def __init__(self, *, detector: Network, keep_frozen: bool = False) -> None:
        super().__init__()
        self.detector = copy.deepcopy(detector)
        self.frozen = copy.deepcopy(detector) if keep_frozen else None
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class SemiMethod(Protocol[Pseudo]):
    """A way to learn from labeled and unlabeled images. It is also a module, and may hold
    parameters that only training needs. The trainer never looks inside `Pseudo`. If that has
    `as_boxes(image_size) -> Candidates | None`, the report draws it.
    """

    def pseudo_label(self, teacher: Teacher[Any], weak_views: Tensor) -> Pseudo: ...

    def losses(
        self,
        detector: Any,
        labeled: LabeledViews,
        strong_views: Tensor | None,
        pseudo: Pseudo | None,
    ) -> Losses:
        """During burn-in, `strong_views` and `pseudo` are None."""
        ...


class TeacherUpdate(Protocol):
    def __call__(self, teacher: Teacher[Any], detector: nn.Module, step: int) -> None:
        """Move the teacher toward the student. `step` counts from the teacher's start."""
        ...
