# @package _global_
# The MRI paper's Table 5: CNNs with a branch for each map.
grids:
  table5:
    model: cnn3d
    features: [t1+gmd, t1+lvc, gmd+lvc, t1+gmd+lvc]
    model.filters: [cnn2, cnn6]
