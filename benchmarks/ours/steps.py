"""A supervised training step, by the trainer and hooks that `d2ext train` uses."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import EventStorage
from omegaconf import DictConfig
from PIL import Image

from benchmarks.ours.networks import Network
from benchmarks.task import Facts, Job, Task
from d2ext.config import build
from d2ext.data.loader import Batches
from d2ext.data.views import Batch
from d2ext.engine.clock import Clock
from d2ext.engine.semi_trainer import SemiTrainer
from d2ext.engine.setup import build_student
from d2ext.engine.solver import Solver
from d2ext.geometry.boxes import envelopes_to_polygons
from d2ext.raster.windows import Tiling
from d2ext.records import Kind, Objects, Scene


def step(network: Network, job: Job, *, float32: bool) -> Task:
    """Forward, losses, backward, clipping and AdamW. As for the peer, the batch is ready."""
    config = network.config("dataloader.labeled=1", "dataloader.geometry.zoom=[1.0,1.0]")
    if float32:
        config.train.amp = False
    batch = _batch(network, config, job)
    trainer = _trainer(network, config, batch)

    def run() -> None:
        with trainer.storage:
            trainer.before_step()
            trainer.run_step()
            trainer.after_step()
        trainer.iter += 1

    def facts(_: None) -> Facts:
        # `Solver` logs the norm only in the steps that it does not skip.
        steps_taken = len(trainer.storage.history("gradient_norm").values())
        return {
            "objects": sum(map(len, batch.labeled.instances)),
            "finite": steps_taken == trainer.iter,
            "threads": torch.get_num_threads(),
        }

    return Task(run, facts)


def _batch(network: Network, config: DictConfig, job: Job) -> Batch:
    """Pass each tile through the loader, whole, and join them."""
    tiles = job.load(network.tiles)
    size = config.fitted.crop = tiles["images"].shape[1]
    parts = []
    for number, pixels in enumerate(tiles["images"]):
        image, own = job.path(f"{network.tiles}_{number}.png"), tiles["owners"] == number
        Image.fromarray(pixels).save(image, compress_level=0)
        objects = Objects(
            envelopes_to_polygons(tiles["envelopes"][own]),
            np.array(network.classes)[tiles["classes"][own]],
            np.full(own.sum(), Kind.HBOX),
            np.zeros(own.sum(), bool),
        )
        batches = Batches(
            labeled=[Scene(image.stem, image, objects)],
            unlabeled=[],
            classes=network.classes,
            tiling=Tiling(size, 0),
            recipe=build(config.dataloader),
            seed=[0],
        )
        parts.append(batches[0].labeled)
    images = torch.cat([part.images for part in parts])
    return Batch(replace(parts[0], images=images, instances=[p.instances[0] for p in parts]), None)


def _trainer(network: Network, config: DictConfig, batch: Batch) -> SimpleTrainer:
    def batches(_: int) -> Generator[Batch, None, None]:
        while True:
            yield batch

    student = build_student(config, network.classes, resuming=False)
    optimizer = build(config.optimizer, model=student)
    clock = Clock(max_iter=config.train.max_iter, minutes=None)
    semi = SemiTrainer(
        student=student,
        teacher=build(config.teacher, detector=student.detector),
        update=build(config.teacher_update),
        phases=build(config.phases),
        batches=batches,
        clock=clock,
        seed=[0],
    )
    solver = Solver(
        student=student,
        optimizer=optimizer,
        multiplier=build(config.lr_multiplier),
        max_norm=config.train.max_gradient_norm,
        clock=clock,
    )
    trainer = SimpleTrainer(student, semi, optimizer)
    trainer.register_hooks([semi, solver, clock])
    with EventStorage() as trainer.storage:
        trainer.before_train()
    return trainer
