"""Runs torch models: the decode loops, the KV cache, sampling, codecs and the layers that families share."""
