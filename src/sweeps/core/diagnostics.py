"""Collects problems, notices and facts so that they can be reported together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sweeps.core.errors import InputError


@dataclass
class Diagnostics:
    """`problems` prevent training, `notices` are logged before it, and only `sweeps check` prints `facts`."""

    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)

    @contextmanager
    def collect_problems(self) -> Iterator[None]:
        """Catch an `InputError` raised in the block and append its messages to `problems`."""
        try:
            yield
        except InputError as error:
            self.problems += error.problems

    def raise_problems(self) -> None:
        if self.problems:
            raise InputError(*self.problems)
