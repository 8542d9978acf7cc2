"""Your own network

A three-layer `nn.Module` with dropout on a simulated table of 740 × 170, under 10×10 CV for 100 epochs without early
stopping, as a whole command. The bare loop is PyTorch's AdamW on one fold at a time with the data in memory, timed on
3 folds with the faster of one thread and all, and scaled to 100. SFCN is timed for one fold of MCIC at 6 mm and 3
epochs, reading and validation included, against the same passes and optimiser steps on tensors in memory:
the medians of three alternating runs.
"""

import time
from pathlib import Path

import harness
import numpy as np
import torch

from sweeps.config.composition import compose_configurations
from sweeps.models.sfcn import SFCN
from sweeps.sets.splits import select_validation_rows

SOURCE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, n, k):
        super().__init__(nn.Linear(n, 64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, k))
"""
YAML = """
defaults: [torch_module, _self_]
module: {_target_: own.Net, n: "${shape:feature_count}", k: "${shape:output_count}"}
patience: null
validation: 0
"""


def time_bare_loop(module, inputs, batch_size, epochs):
    labels = torch.arange(len(inputs), device=inputs.device) % 2
    optimizer = torch.optim.AdamW(module.to(inputs.device).parameters())
    start_time = time.perf_counter()
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs), device=inputs.device).split(batch_size):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    next(module.parameters()).cpu()  # waits for a GPU
    return time.perf_counter() - start_time


def measure_small_network(directory, device="cpu", target="10×"):
    (directory / "model").mkdir()
    (directory / "own.py").write_text(SOURCE)
    (directory / "model/own.yaml").write_text(YAML)
    data = harness.write_records(directory / "records.csv", 740, 170)
    seconds = harness.time_sweeps(
        ["train", "--config-dir", ".", "model=own", f"device={device}", *data], directory
    ).seconds
    exec(SOURCE, namespace := {})
    bare_seconds, thread_count = [], torch.get_num_threads()
    for count in (1, thread_count):
        torch.set_num_threads(count)
        bare_seconds.append(
            sum(
                time_bare_loop(namespace["Net"](170, 2), torch.randn(666, 170, device=device), 32, 100)
                for _ in range(3)
            )
        )
    return [*harness.format_ratio_row("a small network, 100 folds", seconds, min(bare_seconds) * 100 / 3), target]


def measure_volume_network(directory):
    dataset = harness.load_mcic_cohort(directory, voxel_mm=6).create_dataset(["gmd"], 0)
    training = dataset.take(np.arange(5, 99))
    [configuration] = compose_configurations({"model": ["sfcn"], "model.epochs": [3]})
    row_count = len(training) - len(select_validation_rows(training, configuration.model.validation))
    inputs = torch.randn(row_count, 1, *dataset.subjects.features["gmd"].grid.shape)
    configuration.model.check_fold(training)  # imports and warms up
    timings = []
    for _ in range(3):
        start_time = time.perf_counter()
        list(configuration.model.fit([training]))
        timings.append((time.perf_counter() - start_time, time_bare_loop(SFCN(1, 2), inputs, 8, 3)))
    seconds, bare_seconds = np.median(timings, axis=0)
    return ["SFCN, one fold", f"{seconds:.1f} s", f"{bare_seconds:.1f} s", f"{seconds / bare_seconds - 1:+.0%}", "+10%"]


def measure():
    with harness.create_temporary_directory() as directory:
        rows = [measure_small_network(Path(directory)), measure_volume_network(directory)]
    return harness.format_table(["", "sweeps", "bare PyTorch", "ratio", "target"], rows)
