"""Reads German, French, Spanish, Italian and Portuguese, with one set of classes and a table for each."""
