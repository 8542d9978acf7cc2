# The MRI paper's stacked sparse autoencoder.
_target_: sweeps.models.sae.StackedAutoencoder
default_pool: 1000

layers: 500-50
l2: 0.004
sparsity_weight: 4.0
sparsity: 0.15
pretrain_epochs: 100
softmax_epochs: 1000
finetune_epochs: 1000

space:
  features: any
  pool: { low: 100, high: 5000, log: true }
  layers: { shape: narrowing, min_depth: 1, max_depth: 3, min_width: 10, max_width: 500 }
  l2: { low: 0.0004, high: 0.04, log: true }
  sparsity: { low: 0.05, high: 0.3 }
