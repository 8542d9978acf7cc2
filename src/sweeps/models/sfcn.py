"""The Simple Fully Convolutional Network (Peng et al. 2021), with one output for a number in place of age bins."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class SFCN(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_features: int,
        channels: Sequence[int] | str = (32, 64, 128, 256, 256, 64),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        *pooled, last = map(int, channels.split("-") if isinstance(channels, str) else channels)
        layers: list[nn.Module] = []
        for before, after in pairwise([in_channels, *pooled]):
            pool = nn.MaxPool3d(2, ceil_mode=True)  # so that a coarse grid never shrinks to nothing
            layers += [nn.Conv3d(before, after, 3, padding=1), nn.BatchNorm3d(after), pool, nn.ReLU()]
        self.features = nn.Sequential(*layers, nn.Conv3d(pooled[-1], last, 1), nn.BatchNorm3d(last), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(last, out_features))

    def forward(self, volumes: Tensor) -> Tensor:
        return self.head(self.features(volumes).mean((2, 3, 4)))
