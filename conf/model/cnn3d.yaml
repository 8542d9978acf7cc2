# The MRI paper's 3D convolutional network.
_target_: sweeps.models.cnn.ConvolutionalNetwork
default_pool: null # a pool does not apply

filters: cnn2 # cnn1 to cnn7 are the paper's stacks; or any widths, such as 20-40-60
conv_stride: 3
pool_stride: 1
dense: 10
dropout: 0.5
learning_rate: 0.0001
l2: 0.0001
batch_size: 10
epochs: 1000
paper_stop: true # stop once validation accuracy falls while above 75%, with training accuracy above 90%,
min_epochs: 100 # after at least so many epochs
patience: null # epochs without a lower validation loss before stopping, with the best weights kept; null: never
validation: 0.1 # the share of each training set
augment: false # shift by up to 2 voxels, and scale by up to 10%

space:
  features: any
  filters: { shape: widening, min_depth: 3, max_depth: 7, min_width: 5, max_width: 200 }
  learning_rate: { low: 0.00003, high: 0.003, log: true }
  dropout: { low: 0.0, high: 0.7 }
