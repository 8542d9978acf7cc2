# The mean of each region of a label image, in place of a map's voxels.
_target_: sweeps.config.reductions.AtlasSettings
atlas: null # a NIfTI file of region numbers, on any grid in the maps' space
region_names: null # a file with a number and a name on each line; null looks beside the atlas
