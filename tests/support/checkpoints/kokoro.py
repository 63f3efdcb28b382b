"""Kokoro's real graph and four of its real voices, as a checkpoint folder."""

import numpy as np

from omnibus_services.hub import hub_file
from omnibus_services.tts.kokoro.files import REPOSITORY
from tests.support.published import published_file

VOICES = ["af_bella", "af_heart", "am_michael", "bf_emma"]


def voice_file(name):
    return published_file(REPOSITORY, f"voices/{name}.bin", f"kokoro-voices/{name}.bin")


def read_styles(name):
    """Return a voice's style vectors. Row `n` is for an utterance of `n + 1` phonemes."""
    return np.fromfile(voice_file(name), "<f4").reshape(-1, 256)


def checkpoint(folder):
    files = {f"voices/{name}.bin": voice_file(name) for name in VOICES}
    files |= {name: hub_file(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json")}
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(file.absolute())
    return folder
