"""Finds a Step-Audio 2 checkpoint on disk, or downloads it."""

from pathlib import Path
from typing import Literal

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "stepfun-ai/Step-Audio-2-mini"
TOKEN2WAV, SPEECH_TOKENIZER = "token2wav", "speech_tokenizer_v2_25hz.onnx"


class Options(FrameOptions):
    # Both variants have the same layout. The default is `base` if the source's name has the word Base.
    variant: Literal["chat", "base"] | None = None


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "step-audio2" else spec.source
    names = ("flow.pt", "hift.pt", "campplus.onnx", SPEECH_TOKENIZER)
    return checkpoint_folder(source, *([f"{TOKEN2WAV}/{name}"] for name in names))
