"""Splits a language model over several GPUs by tensor parallelism, with one process for each."""
