"""A mock GPU's memory limit, in a module that a worker imports quickly."""

import os


def attach_gpu(gpu, worker_count):
    os.environ["WORKER_COUNT"] = str(worker_count)


def allocate_fraction(fraction):
    """Return the number of workers that share the GPU, if `fraction` of its memory is within this worker's limit."""
    if fraction > 1 / (worker_count := int(os.environ["WORKER_COUNT"])):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
    return worker_count
