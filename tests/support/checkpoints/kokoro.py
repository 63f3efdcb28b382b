"""Kokoro's real graph and real voices, as a checkpoint folder."""

import os
from pathlib import Path

import pytest

from omnibus_services.hub import hub_file
from omnibus_services.tts.kokoro.files import REPOSITORY
from tests.support.processes import ROOT

VOICES = Path(os.environ.get("KOKORO_VOICES", ROOT.parent / "shared" / "data" / "kokoro-voices"))


def checkpoint(folder):
    if not (VOICES / "af_heart.bin").exists():
        pytest.skip(
            "set KOKORO_VOICES to a folder with af_heart, af_bella, am_michael and bf_emma as .bin files"
        )
    (folder / "onnx").mkdir(parents=True)
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (folder / name).symlink_to(hub_file(REPOSITORY, name))
    (folder / "voices").symlink_to(VOICES)
    return folder
