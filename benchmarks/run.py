"""Run the named benchmarks (default: CPU_NAMES) and rewrite their sections of docs/benchmarks.md.

SWEEPS_DATA names the directory of real cohorts. Nothing else should be running.
"""

import os
import platform
import re
import sys
from importlib import import_module, metadata
from pathlib import Path

CPU_NAMES = [
    "sae",
    "release",
    "cnn",
    "tables",
    "linear",
    "analyses",
    "overheads",
    "estimates",
    "scale",
    "preparation",
    "linkage",
]
CPU_NAMES += ["error_rates", "robustness", "halving", "auto", "labels", "networks"]
NAMES = [*CPU_NAMES, "gpu"]
PAGE = Path(os.environ.get("SWEEPS_BENCH_PAGE", Path(__file__).parents[1] / "docs" / "benchmarks.md"))
PAGE_HEADER = """# Benchmarks

`make bench` writes this page; `make bench ONLY=cnn` rewrites one section. Each baseline is timed in the same run as
the figure beside it. `ONLY=gpu` adds a section on an NVIDIA GPU: where there is none, nothing was measured on one.
On a shared virtual machine, the plain networks' times vary by up to half from run to run, and those of `sweeps` by
about a fifth, so ratios are rough.
"""


def describe_machine():
    from sweeps.core.threads import count_available_threads

    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = match[1] if match else platform.processor()
    return f"{count_available_threads()} cores of {processor}, torch {metadata.version('torch')}"


def main(names):
    for name in names:
        module = import_module(name)
        title, _, method = module.__doc__.partition("\n\n")
        section = f"## {title}\n\n{method}\n{module.measure()}\n\n`make bench ONLY={name}`, on {describe_machine()}.\n"
        print(section)
        parts = re.split(r"\n(?=## )", PAGE.read_text())[1:] if PAGE.exists() else []
        sections = {re.search(r"ONLY=(\w+)`, on", part)[1]: part for part in parts} | {name: section}
        PAGE.write_text(
            "\n".join([PAGE_HEADER, *(sections[section_name] for section_name in NAMES if section_name in sections)])
        )


if __name__ == "__main__":
    main(sys.argv[1:] or CPU_NAMES)
