# The records paper's network. Its widths and dropout rates are not published, so these are ours.
_target_: sweeps.models.mlp.Perceptron
default_features: table
default_pool: 1000

layers: 64-32
dropout: 0.5
input_dropout: 0.2
learning_rate: 0.001
weight_decay: 0.01
batch_size: 16
epochs: 500
patience: 30 # epochs without a lower validation loss before stopping, with the best weights kept; null: never
validation: 0.1 # the share of each training set

space:
  layers: { shape: narrowing, min_depth: 1, max_depth: 3, min_width: 8, max_width: 256 }
  dropout: { low: 0.0, high: 0.7 }
  learning_rate: { low: 0.0001, high: 0.01, log: true }
  weight_decay: { low: 0.00001, high: 0.1, log: true }
