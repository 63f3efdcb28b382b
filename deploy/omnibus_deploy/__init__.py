"""Holds the command line, the supervisor and stack files."""
