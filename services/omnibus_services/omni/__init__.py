"""Models that span several stages."""
