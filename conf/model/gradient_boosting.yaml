# Gradient-boosted trees (LightGBM), averaged over inner folds, whose held-out predictions balance the scores.
_target_: sweeps.models.boosting.GradientBoosting
default_pool: 1000

n_estimators: 200
learning_rate: 0.05
num_leaves: 8
min_samples_leaf: 5
max_features: 0.3 # the share of columns that each tree may use

space:
  features: any
  pool: { low: 100, high: 10000, log: true }
  learning_rate: { low: 0.01, high: 0.3, log: true }
  num_leaves: { low: 2, high: 64, log: true }
  max_features: { low: 0.05, high: 1.0, log: true }
