_target_: sweeps.sets.splits.Holdout
test_size: 0.2
repeats: 1
group: null
infer_groups: true # false turns off the inferred links between rows
train_fraction: 1.0 # of each training set; several, with -m, give a learning curve
