"""Utilities shared by every layer: errors, files, settings, threads and stable names."""
