# @package _global_
# The records paper's five splits (training/test 35/65 to 65/35) and three epoch limits.
defaults: [paper_records, _self_]

grids:
  splits:
    cv.test_size: [0.65, 0.6, 0.5, 0.4, 0.35]
    model.epochs: [100, 250, 500]
