"""Load users' files into a `Cohort`. No statistic is fitted across subjects here and then used for training."""
