"""Holds the `omnibus` command, with a module for each subcommand, and the helpers that they share."""
