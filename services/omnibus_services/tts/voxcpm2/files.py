"""Finds a VoxCPM2 checkpoint on disk, or downloads it."""

from pathlib import Path

from pydantic import Field

from omnibus_services.hub import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "openbmb/VoxCPM2"
VAE_FILES = ["audiovae.safetensors", "audiovae.pth"]  # either


class Options(ProfileOptions):
    inference_timesteps: int = Field(default=10, ge=2, le=100)  # of the solver, for each patch


def fetch(spec: ModelSpec) -> Path:
    return checkpoint_folder(
        REPOSITORY if spec.source == "voxcpm2" else spec.source, VAE_FILES, ["tokenizer.json"]
    )
