# A random-subspace ensemble: each SVM sees all training subjects and a random share of the pool.
_target_: sklearn.ensemble.BaggingClassifier
default_pool: 10000

estimator:
  _target_: sklearn.svm.LinearSVC
  C: 0.01
  class_weight: balanced
n_estimators: 31
max_features: 0.1
bootstrap: false

space:
  features: any
  pool: { low: 1000, high: 50000, log: true }
  max_features: { low: 0.01, high: 0.5, log: true }
