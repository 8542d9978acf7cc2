_target_: sweeps.models.svm.SupportVectorMachine
default_pool: all

kernel: linear # or rbf, for a table or a pool
c: null # null tunes it inside each fold

space:
  features: any
  c: { low: 0.01, high: 100.0, log: true }
