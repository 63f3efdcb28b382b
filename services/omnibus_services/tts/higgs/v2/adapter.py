"""Higgs Audio v2: a Llama with a dual FFN (separate norms and MLPs for audio), prompted as a chat."""

import re
from pathlib import Path

import numpy as np
from transformers import HiggsAudioV2Config

from omnibus.errors import unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.delay_pattern import apply_delay_pattern
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.higgs.base_adapter import ExtraParams, HiggsAdapter
from omnibus_services.tts.higgs.network import HiggsNetwork
from omnibus_services.tts.higgs.v2.files import Options, codec_folder, fetch
from omnibus_services.tts.higgs.v2.text import SOUND_MARKS, TAGS, prepare_text
from omnibus_services.voices.voice import Voice

_SYSTEM = (
    "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
    "Generate audio following instruction.\n\n"
    "<|scene_desc_start|>\nAudio is recorded from a quiet room.\n<|scene_desc_end|><|eot_id|>"
)
_TURN = (
    "<|start_header_id|>user<|end_header_id|>\n\n{text}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n<|audio_out_bos|>"
)
_SPEAKER_TAG = re.compile(r"\[SPEAKER\d+\]", re.IGNORECASE)


class HiggsV2(HiggsAdapter):
    default_params = ExtraParams(temperature=1, top_k=50, top_p=0.95, ras_win_max_num_repeat=2)
    tags, prepare_text = TAGS, staticmethod(prepare_text)

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, weights = HiggsAudioV2Config.from_pretrained(folder), Weights(folder, placement)
        rows = weights.take("model.embed_audio_tokens.embed_audio_tokens.weight")
        codes = CodebookEmbedding(rows, [config.codebook_size] * config.num_codebooks, placement)
        backbone = Backbone(config, weights, dual_ffn_prefix="audio_")
        network = HiggsNetwork(backbone, codes, weights.linear("audio_lm_head"), placement)
        weights.skip("text_lm_head.", "audio_decoder_proj.")  # The second holds copies of the heads.
        weights.check_all_taken()
        codec_weights = Weights(codec_folder(folder, options), placement.as_fp32)
        super().__init__(name, network, codec_weights, placement, options, ("en", "zh", "ko", "de", "es"))
        self._tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes(), SOUND_MARKS)
        self.add_profiles(options, "higgs_audio_v2", list(self.codec.codebooks.sizes))

    def check_task(self, request: SpeechRequest) -> None:
        if request.task_type:
            raise unsupported_field("task_type", "This model has one task. Leave the field out.")
        for field, text in (("input", request.input), ("ref_text", request.ref_text or "")):
            if _SPEAKER_TAG.search(text):
                raise unsupported_field(
                    field, "Several speakers are not served. Take out the [SPEAKERn] tags."
                )

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        encode_template, network = self._tokenizer.encode_template, self.network
        frames, transcript = self.reference(request, voice)
        bos_row, eos_row = (
            np.full((1, network.num_codebooks), code) for code in (network.bos_code, network.eos_code)
        )
        prompt = self.text_positions(encode_template(_SYSTEM))
        if frames is not None:
            prompt += self.text_positions(encode_template(_TURN, text=transcript))
            prompt += self.audio_positions(
                apply_delay_pattern(np.vstack([bos_row, frames, eos_row]), network.bos_code, network.eos_code)
            )
            prompt += self.text_positions(encode_template("<|audio_eos|><|eot_id|>"))
        prompt += self.text_positions(encode_template(_TURN, text=text)) + self.audio_positions(bos_row)
        return self.utterance_from_prompt(prompt, request, text)


def load(spec: ModelSpec) -> HiggsV2:
    return load_frame_adapter(HiggsV2, spec, fetch(spec), Options)
