"""Implements Covo-Audio's adapter. Its LM answers the input, with text tokens between its codes."""

import json
from pathlib import Path

from pydantic import Field
from transformers import Qwen2Config, Qwen2Tokenizer

from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS, SpeechRequest
from omnibus_services.engine.codec.segments import SegmentDecoder
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.covo_audio.codec import CovoCodec
from omnibus_services.tts.covo_audio.files import (
    DEFAULT_VOICE,
    SYSTEM_PROMPT,
    VOICE_FILES,
    Options,
    fetch,
)
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.voices.voice import TTSCapabilities, Voice

_CHAT_TEMPLATE = (
    "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
)
# The model writes five text tokens, then 15 codes, and so on. So this many tokens hold a code.
_MIN_TOKENS = 6
_MAX_CODES = 1536  # This is the codes' share of 2,048 tokens.


class CovoParams(SpeechSamplingParams):
    repetition_penalty: float = Field(ge=1, le=2)


class CovoAudio(FrameAdapter):
    default_params: CovoParams = CovoParams(temperature=0, top_k=-1, top_p=1, repetition_penalty=1.1)
    cloning_advice = "Its open weights have no encoder for a voice. Name one of its own voices."
    reads_text = False

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        extras = options.decoder_dir or folder / "token2wav"
        self._system_prompt = (extras / SYSTEM_PROMPT).read_text("utf-8-sig").strip()
        self._tokenizer = PromptTokenizer(Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer.to_str())
        self.codec = CovoCodec(folder, extras, placement.as_fp32)
        others = {file.parent.name for file in extras.glob(f"*/{VOICE_FILES[0]}")} - {DEFAULT_VOICE}
        voices = {"default": DEFAULT_VOICE} | {other: other for other in sorted(others)}
        self._voices = {voice: self.codec.read_voice(extras / part) for voice, part in voices.items()}
        self.network = self._load_network(folder, placement, options)
        super().__init__(build_engine(self.network, SegmentDecoder(self.codec), placement, options))
        self.capabilities = TTSCapabilities(tuple(self._voices), ("zh", "en"), self.engine.frame_rate)

    def _load_network(self, folder: Path, placement: Placement, options: Options) -> TokenLM:
        config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
        weights.skip("encoder.", "audio_adapter.")  # These are for audio in the prompt.
        first_code = config.get("audio_token_index", 151_671)
        tokens = TokenLMConfig(
            range(first_code, first_code + self.codec.flow.num_codes),
            [self._tokenizer.tag_id("<|im_end|>")],
            text_tokens=range(first_code),
            penalty_window=options.max_context,
            penalises_prompt=True,
        )
        backbone = Backbone(Qwen2Config(**config["llm_config"]), weights, "llm.model")
        network = TokenLM(tokens, backbone, backbone.embed, weights.take("llm.lm_head.weight"), placement)
        weights.check_all_taken()
        return network

    def segment_size(self, request: SpeechRequest) -> int:
        """Each segment gets an answer of its own, so a text is split only if the request asks for that."""
        return 0 if request.non_streaming_mode is False else 4 * MAX_INPUT_CHARACTERS

    def frame_limit(self, text: str) -> int:
        """A short question may have a long answer."""
        return _MAX_CODES

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        return self.network.utterance(
            self._tokenizer.encode_template(_CHAT_TEMPLATE, system=self._system_prompt, text=text),
            apply_extra_params(self.default_params, request).as_row(),
            self.frame_limit(text),
            _MIN_TOKENS,
            self._voices[voice.name or "default"],
        )


def load(spec: ModelSpec) -> CovoAudio:
    return load_frame_adapter(CovoAudio, spec, fetch(spec), Options)
