"""Runs the talker of Ming-flash-omni, without its thinker."""
