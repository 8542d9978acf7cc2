defaults:
  - _self_
  - model: sae
  - cv: kfold
  - executor: local
  - optional reduction: null
  - optional search: null
  - optional experiment: null

name: null # the experiment; by default the table's name, or "simulated"
seed: 0
features: null # t1, gmd, lvc, a path column or table, joined by +; null takes the model's default
pool: null # voxels kept from each map, or all; null takes the model's default
fusion: early # for combined features: early concatenates them; late fits a model for each and blends those
confounds: []
harmonize: null # or combat
permutations: 0
metric: null # what ranks, is searched for and is corrected; null is auc, or mae for a number; or covariate_balanced
analysis_role: exploratory # or primary, for the one planned analysis of a cohort, or sensitivity
tags: {} # for MLflow and `sweeps runs`, as tags.NAME=VALUE
save_fold_models: false # keep each fold's fitted model, for `sweeps export repeat=0 fold=3`
device: auto # where networks train: cuda if there is an NVIDIA GPU, and otherwise cpu; or cpu, cuda, mps
timeout_seconds: null # a budget for the whole command
overwrite: false # whether to replace output files that sweeps did not write, or that were edited since

data: # with no table, the simulated cohort
  table: []
  sheet: []
  decimal: null # point or comma, for a file that does not show which
  id: null
  label: null
  positive: []
  negative: []
  classes: [] # two or more, the reference first, in place of positive and negative; | pools values
  task: null # regression, for a numeric label with ten values or fewer
  images: null
  patterns: { t1: null, gmd: null, lvc: null }
  drop: []
  where: []
  columns: []
  exclude: []
  allow: []
  missing: []
  site: null
  age: null # the column with that role, where its name does not tell; or none
  sex: null
  date: null
  class_names: [] # to show: in the order of classes, or the positive class and then the negative one
  mask: null
  voxel_mm: null
  smooth_mm: null
  normalize: null # global divides each map by its mean in the brain; a column, such as TIV, divides maps and measures

table: # how features=table becomes numbers, within each fold
  impute: median # or most_frequent; categories always take the most frequent
  encoding: onehot # or label
  scaling: robust # by median and quartiles, with outliers clipped smoothly; or standard
  max_correlation: null # drops a column that correlates more than this with an earlier one
