"""The manager owns the processes of a stack's workers, and loads and unloads its models."""
