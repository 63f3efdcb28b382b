"""Finds where the turns of a conversation start and end, in many live streams at once."""
