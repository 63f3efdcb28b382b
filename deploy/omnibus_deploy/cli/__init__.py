"""The `omnibus` command, with a module for each subcommand."""
