"""The training loop. Unlike `SimpleTrainer.train`, it can end by the clock or by a signal."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from detectron2.engine import SimpleTrainer
from detectron2.utils.events import EventStorage

from d2ext.engine.clock import Clock
from d2ext.memory import release_freed_memory

_STEPS_BETWEEN_RELEASES = 20


def run_steps(trainer: SimpleTrainer, clock: Clock) -> None:
    trainer.iter = trainer.start_iter = clock.step
    with EventStorage(clock.step) as trainer.storage, _stop_on_signals(clock):
        trainer.before_train()
        try:
            while not (clock.finished or clock.stopping):
                # For other people's hooks. In a timed run it is an estimate.
                total = round(clock.step / clock.progress) if clock.progress else 0
                trainer.max_iter = max(total, clock.step + 1)
                trainer.before_step()
                trainer.run_step()
                trainer.after_step()
                trainer.iter = clock.step
                if clock.step % _STEPS_BETWEEN_RELEASES == 0:
                    release_freed_memory()
        finally:
            trainer.after_train()


@contextmanager
def _stop_on_signals(clock: Clock) -> Iterator[None]:
    """Let Ctrl-C and SIGTERM finish the step and save. A second Ctrl-C stops at once."""

    def request_stop(number: int, _: object) -> None:
        clock.stop_requested = True
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
