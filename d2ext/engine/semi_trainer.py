"""The hook that turns Detectron2's `SimpleTrainer` into a teacher-student trainer."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from detectron2.engine import HookBase
from torch import Tensor

from d2ext.data.views import Batch
from d2ext.engine.clock import Clock
from d2ext.engine.protocols import Teacher, TeacherUpdate
from d2ext.engine.student import StepInput, Student
from d2ext.modeling.precision import fast_precision


@dataclass(frozen=True)
class LinearRamp:
    length: float = 0.1

    def __call__(self, since_burn_in: float) -> float:
        return min(1.0, since_burn_in / self.length) if self.length else 1.0


@dataclass(frozen=True)
class ExponentialRamp:
    """Rises from exp(-2) to 1."""

    length: float = 0.1

    def __call__(self, since_burn_in: float) -> float:
        return math.exp(2 * (LinearRamp(self.length)(since_burn_in) - 1))


@dataclass(frozen=True)
class Phases:
    """When things start, as shares of the run.

    Attributes:
        teacher_start: The teacher is copied from the student, and follows it from then on.
        burn_in: Unlabeled images join.
        burn_in_steps: They also wait for this many steps. Before that, the teacher is too poor
            to be worth the time, so a very short run uses the labeled images alone.
        unsupervised_weight: The final weight of their losses, which `ramp` leads up to.
    """

    teacher_start: float
    burn_in: float
    burn_in_steps: int = 0
    unsupervised_weight: float = 1.0
    ramp: Callable[[float], float] = field(default_factory=LinearRamp)

    def __post_init__(self) -> None:
        if not (0 <= self.teacher_start <= 1 and 0 <= self.burn_in <= 1):
            raise ValueError("teacher_start and burn_in are shares of the run, from 0 to 1.")


class SemiTrainer(HookBase):
    """Runs the teacher before each step, and updates it afterwards.

    It is also the trainer's data loader: each item is the input that `before_step` prepared.
    """

    def __init__(
        self,
        *,
        student: Student,
        teacher: Teacher[Any],
        update: TeacherUpdate,
        phases: Phases,
        batches: Callable[[int], Generator[Batch, None, None]],
        clock: Clock,
        seed: Sequence[int],
    ) -> None:
        self.student, self.teacher, self.phases = student, teacher, phases
        self._update, self._batches_from, self._clock, self._seed = update, batches, clock, seed
        self._teacher_steps: int | None = None
        self.past_burn_in = False
        self.last_pseudo_labels: tuple[Tensor, Any] | None = None  # with their weak views

    @property
    def teacher_started(self) -> bool:
        return self._teacher_steps is not None

    def __iter__(self) -> Iterator[StepInput]:
        while True:
            yield self._input

    def before_train(self) -> None:
        self._batches = self._batches_from(self._clock.step)

    def before_step(self) -> None:
        progress, detector = self._clock.progress, self.student.detector
        # Seeding each step leaves no generator state to checkpoint.
        sequence = np.random.SeedSequence([*self._seed, self._clock.step])
        torch.manual_seed(int(sequence.generate_state(1)[0]))
        if not self.teacher_started and progress >= min(
            self.phases.teacher_start, self.phases.burn_in
        ):
            self.teacher.detector.load_state_dict(detector.state_dict())
            self._teacher_steps = 0
        due = progress >= self.phases.burn_in and self._clock.step >= self.phases.burn_in_steps
        if due and not self.past_burn_in:
            if self.teacher.frozen is not None:
                self.teacher.frozen.load_state_dict(detector.state_dict())
            self.past_burn_in = True

        batch = next(self._batches)
        self._input = StepInput(replace(batch.labeled.to(detector.device), progress=progress))
        if self.past_burn_in and batch.unlabeled is not None:
            views = batch.unlabeled.to(detector.device)
            with torch.no_grad(), fast_precision(detector.device, self.student.amp):
                pseudo = self.student.method.pseudo_label(self.teacher, views.weak)
            self.last_pseudo_labels = views.weak, pseudo
            waited = progress * self.phases.burn_in_steps / max(self._clock.step, 1)
            ramp = self.phases.ramp(max(progress - max(self.phases.burn_in, waited), 0))
            weight = self.phases.unsupervised_weight * ramp
            self._input = StepInput(self._input.labeled, views.strong, pseudo, weight)

    def after_step(self) -> None:
        if self._teacher_steps is not None:
            self._teacher_steps += 1
            self._update(self.teacher, self.student.detector, self._teacher_steps)

    def after_train(self) -> None:
        self._batches.close()

    def state_dict(self) -> dict[str, Any]:
        return {"teacher_steps": self._teacher_steps, "past_burn_in": self.past_burn_in}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._teacher_steps, self.past_burn_in = state["teacher_steps"], state["past_burn_in"]
