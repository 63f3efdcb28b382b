"""Loads Kokoro's voices. Each is a table with a style vector of 256 values for every length of utterance."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from omnibus.errors import SetupError
from omnibus_services.tts.profiles import Profile

STYLE_LENGTH = 256
MAX_PHONEMES = 510

StyleTable = NDArray[np.float32]


def read_table(path: Path) -> StyleTable:
    values = np.fromfile(path, "<f4")
    # Some published files have two rows to spare.
    if (
        values.size % STYLE_LENGTH
        or values.size < MAX_PHONEMES * STYLE_LENGTH
        or not np.isfinite(values).all()
    ):
        raise SetupError(
            f"{path} is no Kokoro voice, which is {MAX_PHONEMES} x {STYLE_LENGTH} raw float32 values."
        )
    return values.reshape(-1, STYLE_LENGTH)[:MAX_PHONEMES]


def table_from_embedding(embedding: NDArray[np.float32]) -> StyleTable:
    """Use one style vector for every length."""
    return np.broadcast_to(embedding, (MAX_PHONEMES, STYLE_LENGTH))


def table_from_profile(profile: Profile) -> StyleTable:
    embedding = profile.tensors.get("speaker_embedding", np.empty(0))
    if (
        profile.mode not in (None, "xvec")
        or embedding.size != STYLE_LENGTH
        or not np.isfinite(embedding).all()
    ):
        raise ValueError(
            f"Kokoro takes the mode `xvec`: a `speaker_embedding` of {STYLE_LENGTH} finite values"
        )
    return table_from_embedding(embedding.astype(np.float32).ravel())
