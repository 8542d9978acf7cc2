"""Metrics, intervals and comparisons, all from held-out predictions. Nothing is retrained."""
