"""Tables

The network at the records paper's size (1,205 simulated rows, 17 inputs, 500 epochs, batches of 16, no early stop) in
10×10 cross-validation, as a whole process. The plain version is one Lightning fit a fold with a `DataLoader` and no
logging or validation, timed on 50 epochs of one fold and scaled.
"""

import time
from pathlib import Path

import harness
import plain
import torch
from lightning.pytorch import LightningModule

from sweeps.models.trainer import train_module


class BaselineModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = plain.build_perceptron(17, (64, 32), 0.5)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def measure():
    examples = torch.utils.data.TensorDataset(torch.randn(976, 17), torch.randint(2, (976,)))
    loader = torch.utils.data.DataLoader(examples, 16, shuffle=True)
    train_module(BaselineModule(), loader)
    started = time.perf_counter()
    train_module(BaselineModule(), (batch for _ in range(50) for batch in loader))
    baseline_seconds = (time.perf_counter() - started) * 10 * 100
    with harness.create_temporary_directory() as directory:
        overrides = harness.write_records(Path(directory, "paper.csv"), 1205, 17)
        timing = harness.time_sweeps(["train", "model=mlp", "model.patience=null", *overrides], directory)
        check = harness.time_sweeps(
            ["check", *harness.write_records(Path(directory, "large.csv"), 100_000, 200)], directory
        )
    rows = [harness.format_ratio_row("100 folds of `model=mlp`", timing.seconds, baseline_seconds)]
    note = f"`sweeps check` on a CSV of 100,000 rows and 200 columns: {check.seconds:.1f} s, {check.gigabytes:.1f} GB."
    return f"{harness.format_table(['', 'sweeps', 'plain', 'ratio'], rows)}\n\n{note}"
