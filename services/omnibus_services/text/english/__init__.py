"""Reads English: each module holds the token classes of one kind, and `speller` puts them in order."""
