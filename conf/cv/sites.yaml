# Leave one site out. It needs data.site.
_target_: sweeps.sets.splits.Sites
repeats: 1
group: null
infer_groups: true # false turns off the inferred links between rows
train_fraction: 1.0 # of each training set; several, with -m, give a learning curve
