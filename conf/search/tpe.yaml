sampler: tpe # or random, gp, cmaes, or any Optuna sampler by _target_
n_startup_trials: null # random trials before the sampler adapts; null is 5
trials: 50
initial_trials: [] # settings to try first
across_models: false # with several values of model, one study and one budget for all
objectives: [] # the metric, then parameter_count or seconds_per_fold
max_concurrent_trials: 6
prune: true # successive halving: only the best trials get more than one repeat
nested: false # search inside each outer fold
inner_folds: 5
inner_repeats: 1
