"""Finds a CosyVoice3 checkpoint on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_files
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
# Only its config and tokenizer are needed, since llm.pt has the trained weights.
BACKBONE = "CosyVoice-BlankEN"
SPEECH_TOKENIZER = "speech_tokenizer_v3.onnx"

Options = FrameOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "cosyvoice3" else spec.source
    backbone = (
        f"{BACKBONE}/{name}" for name in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt")
    )
    return checkpoint_files(
        source,
        *backbone,
        "llm.pt",
        "flow.pt",
        "hift.pt",
        "campplus.onnx",
        SPEECH_TOKENIZER,
        config="cosyvoice3.yaml",
    )
