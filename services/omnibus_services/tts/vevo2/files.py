"""Finds a Vevo2 checkpoint and its Whisper on disk, or downloads them."""

from pathlib import Path
from typing import Any

import json5

from omnibus_services.checkpoints import checkpoint_files, network_folder
from omnibus_services.spec import ModelSpec, explain_load_errors
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "RMSnow/Vevo2"
LM = "contentstyle_modeling/posttrained"
TOKENIZER = "tokenizer/contentstyle_fvq16384_12.5hz"
FLOW = "acoustic_modeling/fm_emilia101k_singnet7k_repa"
VOCODER = "vocoder"
WHISPER = "whisper-medium"


class Options(FrameOptions):
    whisper: str | None = None  # This hub id or folder replaces the Whisper that encodes reference audio.


def fetch(spec: ModelSpec) -> Path:
    folder = checkpoint_files(
        REPOSITORY if spec.source == "vevo2" else spec.source,
        *(f"{part}/model.safetensors" for part in (LM, TOKENIZER, FLOW, VOCODER)),
        *(f"{part}/config.json" for part in (LM, FLOW, VOCODER)),
        f"{LM}/generation_config.json",
        f"{LM}/tokenizer.json",
        f"{FLOW}/whisper_stats.pt",
        config=f"{LM}/amphion_config.json",
    )
    whisper_folder(folder, Options.model_validate(spec.options))
    return folder


def whisper_folder(checkpoint: Path, options: Options) -> Path:
    bundled = checkpoint / WHISPER
    return network_folder(options.whisper or (str(bundled) if bundled.is_dir() else f"openai/{WHISPER}"))


def read_config(path: Path) -> Any:
    """Amphion's configs are JSON with comments and trailing commas."""
    with explain_load_errors(path, "JSON"):
        return json5.loads(path.read_bytes())
