"""Networks as users write them."""

import random

import torch
from lightning.pytorch import LightningModule
from torch import nn


class Dense(nn.Sequential):
    def __init__(self, in_features, out_features, width=16, dropout=0.2, norm=False):
        hidden = [nn.Linear(in_features, width), *([nn.BatchNorm1d(width)] if norm else []), nn.ReLU()]
        super().__init__(*hidden, nn.Dropout(dropout), nn.Linear(width, out_features))


class Branching(Dense):
    def forward(self, inputs):
        return super().forward(inputs if inputs.abs().max() < 1e6 else 0 * inputs)


class RandomFeatures(Dense):
    def __init__(self, in_features, out_features):
        super().__init__(8, out_features)
        self.projection = torch.randn(in_features, 8)

    def forward(self, inputs):
        return super().forward(inputs @ self.projection)


class OwnSteps(LightningModule):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.save_hyperparameters()
        self.layers = Dense(in_features, out_features)

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        loss = nn.functional.mse_loss if batch[1].is_floating_point() else nn.functional.cross_entropy
        return loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("own_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Annealed(Dense):
    step_count = 0

    def forward(self, inputs):
        self.step_count += self.training
        return super().forward(inputs * min(1, self.step_count / 20))


class Jittered(Dense):
    def forward(self, inputs):
        return super().forward(inputs * random.uniform(0.9, 1.1))


class WithConstant(Dense):
    def forward(self, inputs):
        return super().forward(inputs) * torch.tensor([1.0, 2.0], device=inputs.device)
