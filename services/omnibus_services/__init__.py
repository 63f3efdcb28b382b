"""Holds the stage workers: one runtime, and a folder for each model family."""
