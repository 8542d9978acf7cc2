# A ridge classifier that gives probabilities.
_target_: sweeps.models.linear.Ridge
default_pool: all

penalty: null # in units of the mean eigenvalue; null tunes it inside each fold

space:
  features: any
  penalty: { low: 0.001, high: 1000.0, log: true }
