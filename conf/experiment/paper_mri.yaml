# @package _global_
# All 113 configurations of the MRI paper.
defaults: [paper_table2, paper_table3, paper_table4, paper_table5]
