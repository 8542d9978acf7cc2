_target_: sweeps.sets.splits.KFold
folds: 10
repeats: 10
group: null # a column; subjects that share a value stay on one side of every split
infer_groups: true # false turns off the inferred links between rows
train_fraction: 1.0 # of each training set; several, with -m, give a learning curve
