"""From overrides, through Hydra, to a typed `Configuration`."""
