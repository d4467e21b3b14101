"""The benchmark's own logic, without the peers."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import report, turns
from benchmarks.calibration import ClassLayers
from benchmarks.rows import ROWS
from benchmarks.stand_in import write_stand_in
from benchmarks.task import Job
from benchmarks.turns import Outcome, Timing, time_row
from benchmarks.worker import BenchError, start


class Scripted:
    """A worker that gives set answers, and notes which tasks are timed."""

    def __init__(self, name, seconds, facts, timed):
        self.name, self.seconds, self.facts, self.timed = name, iter(seconds), facts, timed

    def ask(self, command, task=""):
        if command == "time":
            self.timed.append(self.name)
            return next(self.seconds)
        return self.facts


def outcome(name, ours, peer, **more):
    return Outcome(ROWS[name], Timing([ours], {}), Timing([peer], {}), **more)


def test_sides_take_turns_and_medians_count(monkeypatch):
    monkeypatch.setattr(turns, "_PAUSE_SECONDS", 0)
    timed = []
    ours = Scripted("ours", [1, 9, 2], {"kept": [0]}, timed)
    peer = Scripted("peer", [5, 4, 60], {"kept": [0]}, timed)
    result = time_row(ROWS["nms"], ours, peer)
    assert timed == ["ours", "peer"] * 3
    assert (result.ours.seconds, result.peer.seconds) == (2, 5)


def test_sides_that_disagree_fail(monkeypatch):
    monkeypatch.setattr(turns, "_PAUSE_SECONDS", 0)
    ours, peer = (Scripted("", [1], {"mAP": value, "labels": 9}, []) for value in (70.0, 70.2))
    with pytest.raises(BenchError, match="mAP"):
        time_row(ROWS["score"], ours, peer, repeats=1)
    ROWS["score"].check(ours.facts, {"mAP": 70.05, "labels": 9})


def test_a_partial_run_keeps_the_other_rows(tmp_path):
    path = tmp_path / "output" / "bench.json"
    for each in (outcome("nms", 1, 2), outcome("score", 3, 4), outcome("nms", 5, 6)):
        report.update_json(path, each)
    expected = {"score": {"ours": 3, "peer": 4}, "nms": {"ours": 5, "peer": 6}}
    assert json.loads(path.read_text()) == expected


def test_the_table_of_a_network_row():
    step = outcome("pwood_step", 10, 24, float32=Timing([20], {}), flops=1e12, matmul_rate=4e11)
    cells = [cell.strip() for cell in report.table([step]).splitlines()[-1].split("|")]
    assert cells[5:-1] == ["2.40", "3, missed", "1.60", "20", "1.20", "100", "25% of 400"]


def test_a_worker_may_print_and_its_failure_is_shown(tmp_path, monkeypatch):
    (tmp_path / "chatty.py").write_text(
        "from benchmarks.task import Task\n"
        "from benchmarks.worker import serve\n"
        "print('hello', flush=True)\n"
        "serve({'good': lambda job: Task(lambda: job.threads, str), 'bad': lambda job: 1 / 0})\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with start(Path(sys.executable), "chatty", Job(str(tmp_path), threads=3)) as worker:
        for command in ("set_up", "warm_up", "time"):
            worker.ask(command, "good")
        assert worker.ask("facts", "good") == "3"
        with pytest.raises(BenchError, match="ZeroDivisionError"):
            worker.ask("set_up", "bad")


def test_calibration_admits_the_wanted_count():
    torch.manual_seed(0)
    layer, features = nn.Linear(8, 3), torch.randn(2, 500, 8) * 1e-3
    layers = ClassLayers([layer], lambda: layer(features), threshold=0.3)

    def passing():
        return float((layer(features).sigmoid() > 0.3).sum()) / 2

    layers.admit(40)
    assert passing() == 40
    layers.aim(40, lambda: passing() / 4)
    assert passing() == 160


def test_the_stand_in_serves_every_row(tmp_path):
    data, job = write_stand_in(tmp_path / "data"), Job(str(tmp_path), threads=1, small=True)
    for prepare in {row.prepare for row in ROWS.values()}:
        prepare(data, job)
    tile = job.load("dota_tile")
    assert tile["images"].shape == (1, job.tile, job.tile, 3)
    assert 0 <= tile["envelopes"].min() < tile["envelopes"].max() <= job.tile
    assert len(np.unique(job.load("crowd")["scores"])) == 1574
