_target_: sklearn.ensemble.RandomForestClassifier
default_pool: 1000

n_estimators: 300
max_features: sqrt
min_samples_leaf: 1

space:
  features: any
  pool: { low: 100, high: 10000, log: true }
  max_features: { low: 0.01, high: 0.5, log: true }
  min_samples_leaf: { low: 1, high: 20, log: true }
