"""antspyx's default chain, for the interpreter that has antspyx. Its arrays are in the working directory."""

import ants
import numpy as np


def load_image(name):
    with np.load(f"{name}.npz") as archive:
        return ants.from_numpy(archive["values"].astype(np.float32), archive["affine"][:3, 3].tolist(), [1.0] * 3)


mask, fixed = load_image("mask"), load_image("template")
brain = ants.n4_bias_field_correction(load_image("brain"), mask)
grey = ants.atropos(brain, mask, m="[0.2,1x1x1]")["probabilityimages"][1]
transforms = ants.registration(fixed, brain, "SyN")["fwdtransforms"]
jacobian = ants.create_jacobian_determinant_image(fixed, transforms[0])
np.save("modulated.npy", (ants.apply_transforms(fixed, grey, transforms) * jacobian).numpy())
