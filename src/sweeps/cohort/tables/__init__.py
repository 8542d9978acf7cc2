"""Read users' table files into typed, joined and audited columns."""
