# Train on earlier subjects and test on later ones. It needs data.date, unless a column's name tells.
_target_: sweeps.sets.splits.Temporal
folds: null # the number of periods to test, of equal size; null takes calendar years if there are a few
repeats: 1
group: null
infer_groups: true # false turns off the inferred links between rows
train_fraction: 1.0 # of each training set; several, with -m, give a learning curve
