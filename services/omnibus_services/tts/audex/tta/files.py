"""Finds Audex's language model and XCodec on disk, or downloads them."""

from pathlib import Path

from pydantic import Field

from omnibus_services.checkpoints import network_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.audex.files import REPOSITORY, fetch_lm
from omnibus_services.tts.frame_options import FrameOptions

CODEC_FOLDER = "xcodec"


class Options(FrameOptions):
    max_context: int = Field(default=2560, ge=256)  # A whole sound takes 2,000 positions after its prompt.
    codec: str = "hf-audio/xcodec-hubert-general-balanced"


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "audex-tta" else spec.source
    folder = fetch_lm(source)
    if (folder / CODEC_FOLDER).is_dir():
        network_folder(source, CODEC_FOLDER)
    codec_folder(folder, Options.model_validate(spec.options))
    return folder


def codec_folder(checkpoint: Path, options: Options) -> Path:
    own = checkpoint / CODEC_FOLDER
    return network_folder(str(own) if own.is_dir() else options.codec)
