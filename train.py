"""The same as `sweeps train`. Try `python train.py --help`."""

import sys

from sweeps.cli import run_program

if __name__ == "__main__":
    run_program(["train", *sys.argv[1:]])
