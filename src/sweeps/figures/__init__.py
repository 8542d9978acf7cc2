"""Plots, brain slices and page templates, which reports and MLflow share."""
