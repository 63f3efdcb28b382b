"""Finds a Higgs Audio v3 checkpoint on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "bosonai/higgs-audio-v3-tts-4b"

Options = ProfileOptions


def fetch(spec: ModelSpec) -> Path:
    return checkpoint_folder(REPOSITORY if spec.source == "higgs-v3" else spec.source, ["tokenizer.json"])
