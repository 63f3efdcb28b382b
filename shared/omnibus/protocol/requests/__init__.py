"""Holds the request schemas, one module for each kind of stage."""
