# For the best honest answer with no settings: a blend of ridge, kernel ridge and boosted trees.
_target_: sweeps.models.auto.Auto
default_pool: null # ridge takes every voxel, and the others blocks of them

trees: 200 # of each boosted model

space:
  features: any
