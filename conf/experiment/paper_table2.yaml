# @package _global_
# The MRI paper's Table 2: autoencoders on single maps.
grids:
  table2:
    model: sae
    features: [t1, gmd, lvc]
    pool: [1000, 5000]
    model.layers: [500, 50, 500-50, 1000-500-100, 100-50-10, 1000-500-100-50-10]
