# @package _global_
# The records paper's protocol. Its widths and dropout rate are not published, so those are model=mlp's own.
defaults:
  - override /model: mlp
  - override /cv: holdout

cv: { test_size: 0.4 }
model:
  epochs: 500
  batch_size: 16
  learning_rate: 0.001
  patience: null
  validation: 0.2
  weight_decay: 0.0
  input_dropout: 0.0
table: { impute: most_frequent, encoding: label, scaling: standard, max_correlation: 0.9 }
