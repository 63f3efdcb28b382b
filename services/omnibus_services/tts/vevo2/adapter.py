"""Implements Vevo2's adapter. The model only clones, and speaks a sentence at a time."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field
from transformers import Qwen2Config

from omnibus.errors import invalid_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.decoder import CodecFrame
from omnibus_services.engine.codec.segments import SegmentDecoder
from omnibus_services.engine.layers.backbone import Backbone, take_head
from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.stream import SEGMENT_BYTES
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.tts.vevo2.codec import Reference, VevoCodec
from omnibus_services.tts.vevo2.files import LM, Options, fetch, read_config, whisper_folder
from omnibus_services.tts.vevo2.reference_encoder import VevoReferenceEncoder
from omnibus_services.voices.voice import Voice

_LANGUAGES = ("en", "zh", "ja", "ko", "fr", "de")
_PROMPT = (
    "<|im_start|>system\nUser will provide you with a text. Please vocalize it with natural expression."
    "<|im_end|>\n<|im_start|>user\n{transcript} {text}<|im_end|>\n"
    "<|im_start|>assistant\n<|content_style_start|>"
)
_MIN_TOKENS, _MAX_TOKENS = 15, 500


class Params(SpeechSamplingParams):
    repetition_penalty: float = Field(ge=0.1, le=10)


class Vevo2(CloningAdapter):
    default_params: Params
    only_clones = True
    needs_transcript = False  # `x_vector_only_mode` needs none.
    segment_bytes = 0
    max_sentence_bytes = SEGMENT_BYTES  # A longer sentence might not fit in `_MAX_TOKENS`.

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        self.codec = VevoCodec(folder, placement)
        cloner = VevoReferenceEncoder(name, folder, whisper_folder(folder, options), placement.as_fp32)
        self._tokenizer = PromptTokenizer((folder / LM / "tokenizer.json").read_bytes())
        tag_id = self._tokenizer.tag_id
        self._code_tokens = [tag_id(f"<|content_style_{n}|>") for n in range(self.codec.flow.num_codes)]
        self._codes = {token: code for code, token in enumerate(self._code_tokens)}
        tokens = TokenLMConfig(
            range(min(self._code_tokens), max(self._code_tokens) + 1),
            end_tokens=[tag_id("<|im_end|>")],
            text_tokens=[tag_id("<|content_style_end|>")],
            penalty_window=options.max_context,
            penalises_prompt=True,
        )
        self.network = _load_network(folder / LM, tokens, placement)
        penalty = read_config(folder / LM / "generation_config.json").get("repetition_penalty", 1)
        self.default_params = Params(temperature=1, top_k=25, top_p=0.8, repetition_penalty=penalty)
        engine = build_engine(self.network, SegmentDecoder(self.codec), placement, options)
        super().__init__(engine, cloner, _LANGUAGES)

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if not (request.x_vector_only_mode or (voice.ref_text or "").strip()):
            raise invalid_field(
                "ref_text", "Send what the sample says, or set `x_vector_only_mode` for its timbre alone."
            )

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        features, transcript = self.reference(request, voice)
        reference = features or Reference()  # Only the warm-up has no features.
        prompt = self._tokenizer.encode_template(_PROMPT, transcript=transcript, text=text)
        if transcript:
            prompt += [self._code_tokens[code] for code in reference.codes.tolist()]
        params = apply_extra_params(self.default_params, request).as_row()
        limit = min(self.frame_limit(text), _MAX_TOKENS)
        utterance = self.network.utterance(prompt, params, limit, _MIN_TOKENS, reference)
        return replace(utterance, frames_of=self._frames_of)

    def _frames_of(self, tokens: list[CodecFrame]) -> list[CodecFrame]:
        """The tokenizer names each code, and need not list them in order."""
        code = self._codes.get(int(tokens[-1][0]))
        return [] if code is None else [np.array([code], np.float32)]


def _load_network(folder: Path, tokens: TokenLMConfig, placement: Placement) -> TokenLM:
    config, weights = Qwen2Config.from_pretrained(folder), Weights(folder, placement)
    backbone, head = Backbone(config, weights), take_head(config, weights)
    weights.check_all_taken()
    return TokenLM(tokens, backbone, backbone.embed, head, placement)


def load(spec: ModelSpec) -> Vevo2:
    return load_frame_adapter(Vevo2, spec, fetch(spec), Options)
