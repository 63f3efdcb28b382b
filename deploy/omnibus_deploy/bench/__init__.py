"""`omnibus bench` generates load and reports on it."""
