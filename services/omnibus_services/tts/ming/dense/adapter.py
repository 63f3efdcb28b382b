"""Implements the dense Ming-TTS's adapter."""

import json
from pathlib import Path

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.ming.base_adapter import MingAdapter
from omnibus_services.tts.ming.dense.files import Options, fetch


class MingTTS(MingAdapter):
    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
        super().__init__(name, folder, config, weights, weights.part("audio.", placement.as_fp32), options)


def load(spec: ModelSpec) -> MingTTS:
    return load_frame_adapter(MingTTS, spec, fetch(spec), Options)
