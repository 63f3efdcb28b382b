"""Holds the service that stores uploads, voice lookup, and the cache of encoded reference audio."""
