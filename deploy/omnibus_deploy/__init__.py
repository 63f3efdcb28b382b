"""The command line, the supervisor and stack files."""
