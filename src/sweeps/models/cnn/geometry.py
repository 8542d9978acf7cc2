"""Sizes under "same" padding: each side becomes ⌈n / stride⌉, with the odd padding element at the end."""

import math
from dataclasses import dataclass

type Shape = tuple[int, ...]

GPU_ALIGNMENT = 8  # values of 16 bits in the widest load, and in a row of a matrix for tensor cores


@dataclass(frozen=True)
class Window:
    """A sliding window of size 3. Along an axis with one output, only the taps that overlap data are retained."""

    inputs: Shape
    outputs: Shape
    taps: Shape
    padding_before: Shape
    padding_after: Shape

    @classmethod
    def from_stride(cls, shape: Shape, stride: int) -> "Window":
        axes = []
        for side in shape:
            outputs = -(-side // stride)
            pad = (outputs - 1) * stride + 3 - side
            axes.append((1, side, 0, 0) if outputs == 1 else (outputs, 3, pad // 2, pad - pad // 2))
        return cls(shape, *zip(*axes, strict=True))

    @classmethod
    def for_dense_layer(cls, shape: Shape) -> "Window":
        """Return the window of a dense layer, which covers all of `shape` at one position."""
        return cls(shape, (1, 1, 1), shape, (0, 0, 0), (0, 0, 0))

    @property
    def position_count(self) -> int:
        return math.prod(self.outputs)

    @property
    def size(self) -> int:
        return math.prod(self.taps)

    @property
    def padding(self) -> list[int]:
        """The padding in the order of `torch.nn.functional.pad`."""
        return [pad for pair in zip(self.padding_before[::-1], self.padding_after[::-1], strict=True) for pad in pair]
