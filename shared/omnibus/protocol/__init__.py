"""Holds the messages on the wire, and the subjects that carry them."""
