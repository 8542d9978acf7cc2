# The leading principal components of each map, or of the table if there is no map.
_target_: sweeps.models.reductions.PrincipalReduction
n_components: 20
