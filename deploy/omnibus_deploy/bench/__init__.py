"""`omnibus bench`: a load generator and its report."""
