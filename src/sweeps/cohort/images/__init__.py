"""Read users' image files into audited, cached maps."""
