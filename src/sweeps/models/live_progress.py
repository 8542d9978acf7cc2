"""Reports a long fit's curves and pace while it trains, through a file in its scratch directory."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from sweeps.core.files import PROGRESS_FILE, write_text
from sweeps.sets import Floats

type Curves = Mapping[str, Sequence[float] | Floats]

_INTERVAL_SECONDS = 5.0
_MAX_POINTS = 100


class ProgressWriter:
    def __init__(self, scratch: Path | None) -> None:
        self.scratch = scratch
        self._start_time = self._write_time = time.monotonic()

    def is_due(self) -> bool:
        return self.scratch is not None and time.monotonic() - self._write_time > _INTERVAL_SECONDS

    def write(self, curves: Curves, **pace: float) -> None:
        """Write the `curves` so far. `pace` may have the seconds `spent` on the chunk, and the `total` of one fold."""
        assert self.scratch
        points = {
            name: [(epoch, float(curve[epoch])) for epoch in range(len(curve))[:: -1 - len(curve) // _MAX_POINTS]]
            for name, curve in curves.items()
        }
        self._write_time = time.monotonic()
        record = {"curves": points, "elapsed": self._write_time - self._start_time, **pace}
        write_text(self.scratch / PROGRESS_FILE, json.dumps(record), durable=False)

    def report_steps[T](self, steps: Iterable[T], get_curves: Callable[[], Curves]) -> Iterator[T]:
        """Yield `steps`, and write the curves between them when that is due."""
        for step in steps:
            if self.is_due():
                self.write(get_curves())
            yield step
