"""Implements what the MOSS models that clone have in common, which is mostly their codec."""

from pathlib import Path

from pydantic import Field

from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_options import ProfileOptions
from omnibus_services.tts.moss_tts.codec import MossReferenceEncoder, load_codec
from omnibus_services.tts.moss_tts.network import MossNetwork
from omnibus_services.tts.sampling_params import SpeechSamplingParams

LANGUAGES = "ar cs da de el en es fa fr hu it ja ko pl pt ru sv tr zh"


class PenalisedParams(SpeechSamplingParams):
    repetition_penalty: float = Field(gt=0, le=2)


class MossCloner(CloningAdapter):
    needs_transcript = False
    profile_type = "moss_tts"  # This is the `model_type` of its precomputed voices.
    adjusts_level = False  # If true, reference audio is moved towards a fixed level.
    network: MossNetwork  # A subclass loads this first.

    def __init__(self, name: str, codec: Path, placement: Placement, options: ProfileOptions) -> None:
        self.codec, weights = load_codec(codec, self.network.num_codebooks, placement, options)
        cloner = MossReferenceEncoder(name, self.codec, weights, self.adjusts_level)
        weights.check_all_taken()
        engine = build_engine(self.network, StreamingDecoder(self.codec), placement, options)
        super().__init__(engine, cloner, LANGUAGES.split())
        self.frame_format = FrameFormat.of_codes(self.codec.codebooks.sizes)
        self.add_profiles(options, self.profile_type, list(self.codec.codebooks.sizes))
