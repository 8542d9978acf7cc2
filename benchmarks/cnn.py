"""3D CNNs

One epoch on 94 MCIC maps at 121×145×121, in batches of 10, with its validation pass. Ours runs through the real
training loop, and is the mean of three epochs after the first. The plain network is `nn.Conv3d`, `BatchNorm3d`, `ReLU`
and `MaxPool3d` with the maps already in memory, timed after one warm-up step. Both use all cores.
"""

import sys
import time

import harness
import numpy as np
import plain
import torch

from sweeps.models.cnn import ConvolutionalNetwork
from sweeps.models.cnn.hyperparameters import PAPER_STACKS
from sweeps.models.cnn.training import FoldTraining
from sweeps.models.devices import get_device
from sweeps.models.trainer import split_batches, train_module
from sweeps.sets.splits import KFold


def time_sweeps_epoch(training, filters, epochs=3):
    warm_up_epochs = 1 if get_device().type == "cpu" else 3  # a GPU captures its graphs in the second epoch
    module = FoldTraining(ConvolutionalNetwork(filters=filters, epochs=warm_up_epochs + epochs), training)
    end_times = []
    end_epoch = module._end_epoch
    module._end_epoch = lambda: (end_epoch(), end_times.append(time.perf_counter()))
    train_module(module, module.iterate_steps())
    return (end_times[-1] - end_times[warm_up_epochs - 1]) / epochs, module


def time_baseline_epoch(training, filters, train_indices, validation_indices):
    device = get_device()
    shape = training.subjects.features["gmd"].grid.shape
    volumes = torch.from_numpy(training.subjects.matrix()).view(-1, *shape).to(device)
    volumes -= volumes[train_indices].mean(0)
    labels, network = torch.from_numpy(training.labels).to(device), plain.Cnn([shape], filters).to(device)
    adam = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-4)

    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    batches = [
        torch.from_numpy(rows).to(device)
        for rows in split_batches(np.random.default_rng(0).permutation(train_indices), 10)
    ]

    def run_step(rows):
        adam.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, on_gpu):
            loss = torch.nn.functional.cross_entropy(network([volumes[rows]]), labels[rows])
        loss.backward()
        adam.step()

    def time_epoch():
        start_time = time.perf_counter()
        network.train()
        for rows in batches:
            run_step(rows)
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, on_gpu):
            network.eval()([volumes[validation_indices]]).cpu()
        return time.perf_counter() - start_time

    run_step(batches[0])
    return min(time_epoch() for _ in range(5 if on_gpu else 1))  # the first on a GPU includes autotuning


def measure(stacks=PAPER_STACKS):
    rows = []
    with harness.create_temporary_directory() as directory:
        dataset = harness.load_mcic_dataset(directory)
        training = KFold().split(dataset)[-1].select_training_set(dataset)
        for number in stacks:
            seconds, module = time_sweeps_epoch(training, PAPER_STACKS[number])
            baseline_seconds = time_baseline_epoch(
                training, PAPER_STACKS[number], module.train_indices, module.validation_indices
            )
            rows.append(
                [f"CNN-{number}", f"{seconds:.2f} s", f"{baseline_seconds:.1f} s", f"{baseline_seconds / seconds:.1f}×"]
            )
            print(rows[-1], file=sys.stderr)
            del module
        peak_gigabytes = []
        for features in ("gmd", "t1+gmd+lvc"):
            overrides = ["model=cnn3d", "model.filters=cnn6", "model.epochs=2", "cv=holdout", "cv.test_size=0.1"]
            peak_gigabytes.append(
                harness.time_sweeps(["train", *overrides, f"features={features}"], directory).gigabytes
            )
    memory_note = "Peak memory of a command that trains one CNN-6 fold on the simulated cohort: "
    memory_note += f"{peak_gigabytes[0]:.1f} GB for one map, {peak_gigabytes[1]:.1f} GB for three."
    return f"{harness.format_table(['stack', 'sweeps', 'plain', 'ratio'], rows)}\n\n{memory_note}"
