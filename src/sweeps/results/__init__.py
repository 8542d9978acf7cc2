"""An experiment's results, read back from the store."""
