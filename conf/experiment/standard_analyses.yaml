# @package _global_
# The standard set for one cohort. Which analyses apply depends on the cohort, so sweeps adds them to this primary one:
# shallow baselines, confounds, sites left out, validation in time, a learning curve and a permutation test.
defaults:
  - override /model: auto

analysis_role: primary
