"""Finds a chat model on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.options import ThinkerOptions

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

Options = ThinkerOptions


def fetch(spec: ModelSpec) -> Path:
    return checkpoint_folder(REPOSITORY if spec.source == "smollm2" else spec.source)
