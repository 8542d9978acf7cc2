"""Runs ANTs operations in an interpreter that has antspyx. It imports nothing from `sweeps`.

A request is one line of JSON on stdin: `operation`, `directory`, `images` (names of `.npz` files in the directory, each
with `values` and `affine`) and `options`. The resulting array goes to `result.npy` in that directory. The reply is one
line of JSON on stdout: null, or an error message. The process exits when stdin closes.

All affines are diagonal with axes that run right, front and up, so ANTs takes those as its own physical space.
"""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import ants
import numpy as np

_TRANSFORMS_FILE = Path("transforms.json")


def estimate_bias_field(image: Any, mask: Any) -> Any:
    convergence = {"iters": [30, 30, 20], "tol": 1e-4}
    return ants.n4_bias_field_correction(
        image, mask, shrink_factor=1, convergence=convergence, spline_param=[1, 1, 1], return_bias_field=True
    ).numpy()


def segment_tissues(image: Any, mask: Any) -> Any:
    """Return the probability maps of three tissue classes, in no particular order."""
    segmentation = ants.atropos(image, mask, "Kmeans[3]", "[0.1,1x1x1]", "[2,0]", r=0)
    return np.stack([probability.numpy() for probability in segmentation["probabilityimages"]])


def register_image(fixed: Any, moving: Any, shrink_factors: list[int], iterations: list[int]) -> Any:
    """Store the transforms from `moving` to `fixed`, and return the Jacobian of their non-linear part.

    The field is smoothed slightly at each step, or the template's sharp edge would dominate the Jacobian.
    """
    affine = ants.registration(
        fixed,
        moving,
        "Affine",
        outprefix="affine",
        aff_iterations=(200, 100),
        aff_shrink_factors=tuple(shrink_factors),
        aff_smoothing_sigmas=(2, 1),
        aff_random_sampling_rate=1,
    )
    transforms = ants.registration(
        fixed, moving, "SyNOnly", affine["fwdtransforms"][0], "syn", reg_iterations=tuple(iterations), total_sigma=0.5
    )["fwdtransforms"]
    _TRANSFORMS_FILE.write_text(json.dumps(transforms))
    return ants.create_jacobian_determinant_image(fixed, transforms[0]).numpy()


def warp_image(reference: Any, image: Any) -> Any:
    """Resample `image` onto the grid of `reference`, through the transforms that `register_image` stored."""
    return ants.apply_transforms(reference, image, json.loads(_TRANSFORMS_FILE.read_text())).numpy()


def load_image(path: Path) -> Any:
    with np.load(path) as archive:
        values, affine = archive["values"], archive["affine"]
    return ants.from_numpy(values, affine[:3, 3].tolist(), np.linalg.norm(affine[:3, :3], axis=0).tolist())


def serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # ITK prints to stdout, which must carry replies only
    ants.config.set_ants_deterministic(False, 1)  # sets the seed, and keeps the thread count
    operations: dict[str, Any] = {
        function.__name__: function for function in (estimate_bias_field, segment_tissues, register_image, warp_image)
    }
    for request in map(json.loads, sys.stdin):
        # antspyx writes tissue maps to temporary files and never removes them. The paths are relative, because ANTs
        # parses commas and brackets in its arguments and antspyx passes them to glob.
        os.chdir(request["directory"])
        tempfile.tempdir, message = ".", None
        try:
            images = {name: load_image(Path(f"{name}.npz")) for name in request["images"]}
            np.save("result.npy", operations[request["operation"]](**images, **request["options"]))
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
        os.chdir(Path(request["directory"]).anchor)  # Windows cannot remove a process's working directory
        print(json.dumps(message), file=replies, flush=True)


if __name__ == "__main__":
    serve_requests()
