"""Implements Step-Audio 2's adapter. Its LM writes text between its codes, and never hears the reference."""

import json
import re
from dataclasses import replace
from pathlib import Path

from pydantic import Field
from transformers import Qwen2Config, Qwen2Tokenizer

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.segments import SegmentDecoder
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.flow_reference import FlowReference
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.tts.step_audio2.codec import StepAudioCodec, StepAudioReferenceEncoder
from omnibus_services.tts.step_audio2.files import TOKEN2WAV, Options, fetch
from omnibus_services.voices.voice import Voice

_LANGUAGES = ("zh", "en", "ja")
_READ_ALOUD = "以自然的语速读出下面的文字。"  # This means "Read the text below at a natural pace."
_CHAT_TEMPLATE = "<|BOT|>system\n{task}<|EOT|><|BOT|>human\n{text}<|EOT|><|BOT|>assistant\n<tts_start>"
_GROUP_CODES = 4  # The model writes groups of one text token and this many codes.


class StepAudioParams(SpeechSamplingParams):
    repetition_penalty: float = Field(ge=1, le=2)


class StepAudio2(CloningAdapter):
    default_params: StepAudioParams = StepAudioParams(
        temperature=0.7, top_k=-1, top_p=0.9, repetition_penalty=1.05
    )
    only_clones, needs_transcript = True, False
    segment_bytes = 0
    max_sentence_bytes = 450  # This is about 30 s of speech, which the default context has room for.

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        named_base = re.search(r"(?i)(\b|_)base(\b|_)", Path(name).name)
        self._is_base = options.variant == "base" if options.variant else bool(named_base)
        self._tokenizer = PromptTokenizer(Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer.to_str())
        self.codec = StepAudioCodec(folder / TOKEN2WAV, placement)
        self.network = self._load_network(folder, placement, options)
        engine = build_engine(self.network, SegmentDecoder(self.codec), placement, options)
        cloner = StepAudioReferenceEncoder(name, folder / TOKEN2WAV)
        super().__init__(engine, cloner, _LANGUAGES, instructions=True)

    def _load_network(self, folder: Path, placement: Placement, options: Options) -> TokenLM:
        config = Qwen2Config(**json.loads((folder / "config.json").read_bytes())["text_config"])
        weights, first_code = Weights(folder, placement), self._tokenizer.tag_id("<audio_0>")
        weights.skip("encoder.", "adapter.")  # These are for audio in the prompt.
        tokens = TokenLMConfig(
            range(first_code, first_code + self.codec.num_codes),  # The token after these only pads a group.
            [self._tokenizer.tag_id("<|endoftext|>" if self._is_base else "<|EOT|>")],
            text_tokens=range(config.vocab_size),
            penalty_window=options.max_context,
            penalises_prompt=True,
        )
        backbone = Backbone(config, weights)
        network = TokenLM(tokens, backbone, backbone.embed, weights.take("lm_head.weight"), placement)
        weights.check_all_taken()
        return network

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        # With a caller's instructions alone, the model would answer the text rather than read it.
        task = f"{(request.instructions or '').strip()}\n{_READ_ALOUD}".lstrip()
        encode = self._tokenizer.encode_template
        if self._is_base:
            prompt = encode("{task}\n", task=task) + encode("{text}<tts_start>", text=text)
        else:
            prompt = encode(_CHAT_TEMPLATE, task=task, text=text)
        utterance = self.network.utterance(
            prompt,
            apply_extra_params(self.default_params, request).as_row(),
            self.frame_limit(text),
            min_tokens=1 + _GROUP_CODES,
            codec_state=voice.features or FlowReference(),  # Only the warm-up has no features.
        )
        return replace(utterance, steps_per_frame=2)  # The text tokens need room in the KV cache too.


def load(spec: ModelSpec) -> StepAudio2:
    return load_frame_adapter(StepAudio2, spec, fetch(spec), Options)
