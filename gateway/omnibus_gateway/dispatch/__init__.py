"""Chooses the model for a request, and calls its worker."""
