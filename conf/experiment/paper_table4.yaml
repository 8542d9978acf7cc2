# @package _global_
# The MRI paper's Table 4: CNNs on single maps.
grids:
  table4:
    model: cnn3d
    features: [t1, gmd, lvc]
    model.filters: [cnn1, cnn2, cnn3, cnn4, cnn5, cnn6, cnn7]
