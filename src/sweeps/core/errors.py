"""Exceptions for invalid input, and formatting helpers for error messages."""

import difflib
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """An error that the user can correct. The command line prints it without a traceback."""

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        items = ("- " + problem.replace("\n", "\n  ") for problem in self.problems)
        return "\n".join([f"{len(self.problems)} problems:", *items])


class WorkerRefusedError(InputError):
    """A worker cannot run a task, for a reason unrelated to the configuration."""


class UnusableRowsError(InputError):
    """A problem with the cohort's `rows`, raised where their IDs are not known."""

    rows: Sequence[int] = ()


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` of `items` and count the rest: `a, b, c and 4 more`."""
    words = [str(item) for item in items]
    joined = ", ".join(words[:limit])
    return joined if len(words) <= limit else f"{joined} and {len(words) - limit:,} more"


def join_with_and(items: Sequence[str]) -> str:
    """Join `items` as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_count(number: int, noun: str) -> str:
    """Return `number` with `noun`, pluralised if needed: `1 subject`, `1,205 subjects`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggest_nearest(text: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `valid` closest to `text`, or lists them if none is close."""
    by_casefold = {word.casefold(): word for word in valid}
    matches = difflib.get_close_matches(text.casefold(), by_casefold, n=1)
    return (
        f"Did you mean {by_casefold[matches[0]]}?"
        if matches
        else f"Choose from: {format_list(by_casefold.values(), 25)}."
    )


def quote_argument(argument: str) -> str:
    """Return `argument` quoted for this system's shells. On Windows only double quotes work in all of them."""
    if sys.platform != "win32":
        return shlex.quote(argument)
    if re.fullmatch(r"[\w+=:./\\~-]+", argument):
        return argument
    return subprocess.list2cmdline([f" {argument}"]).replace('" ', '"', 1)  # the space forces the quotes


def join_arguments(arguments: Iterable[str]) -> str:
    return " ".join(map(quote_argument, arguments))


def format_list_argument(key: str, *values: object) -> str:
    """Return the override `key=a,b`, without a shell's quotes."""
    words = dict.fromkeys(str(value) for value in values)
    items = (f'"{word}"' if "," in word or word.startswith(("[", "'")) or word == "null" else word for word in words)
    return f"{key}={','.join(items) or '[]'}"


def format_override(key: str, *values: object) -> str:
    """Return the override `key=a,b`, quoted for the shell."""
    return quote_argument(format_list_argument(key, *values))
