# The Simple Fully Convolutional Network (Peng et al. 2021).
defaults: [torch_module, _self_]

input_type: volume
module:
  _target_: sweeps.models.sfcn.SFCN
  in_channels: ${shape:channel_count}
  out_features: ${shape:output_count}
  channels: [32, 64, 128, 256, 256, 64]
  dropout: 0.5
batch_size: 8

space:
  module.dropout: { low: 0.0, high: 0.7 }
  optimizer.lr: { low: 0.0001, high: 0.01, log: true }
