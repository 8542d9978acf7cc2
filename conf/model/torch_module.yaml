# The base for a network of your own: any nn.Module or LightningModule. See sfcn.yaml for an example.
_target_: sweeps.models.torch_module.TorchModule
_recursive_: false # each fold builds its own objects
default_pool: 1000 # for vectors; a pool does not apply to volumes

input_type: vector # (batch, features); or volume: (batch, channels, x, y, z), with a channel for each map
module: null # by _target_, with ${shape:…} for the sizes that the data decides; null is one linear layer
optimizer: # a LightningModule configures its own, and its scheduler
  _target_: torch.optim.AdamW
  lr: 0.001
scheduler: null # by _target_, such as torch.optim.lr_scheduler.CosineAnnealingLR
callbacks: [] # Lightning's, each by _target_; as a list, or by name
trainer: {} # arguments of Lightning's Trainer, such as gradient_clip_val
batch_size: 32
epochs: 100
patience: 20 # epochs without a lower validation loss before stopping, with the best weights kept; null: never
validation: 0.1 # the share of each training set
batch_folds: true # train many folds of a small module at once

space: {}
