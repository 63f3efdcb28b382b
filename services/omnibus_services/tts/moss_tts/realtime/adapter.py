"""Implements MOSS-TTS-Realtime's adapter. The prompt holds the voice and the text's first tokens."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.moss_tts.base_adapter import MossCloner, PenalisedParams
from omnibus_services.tts.moss_tts.files import codec_folder
from omnibus_services.tts.moss_tts.realtime.files import Options, fetch
from omnibus_services.tts.moss_tts.realtime.network import RealtimeNetwork
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.voices.voice import Voice

# The model was trained with exactly these words.
_BEFORE_VOICE = (
    "<|im_start|>system\nYou are a highly expressive text-to-speech (TTS) engine developed by Mosi "
    "Intelligence. \nYou possess natural language understanding, emotional modeling, and multi-style speech "
    "generation capabilities, allowing you to generate the corresponding speech based on the text given in "
    "the assistant.<|im_end|>\n<|im_start|>context\nThe assistant section should be synthesized using the "
    "following voice timbre:"
)
_AFTER_VOICE = "<|im_end|>\n<|im_start|>assistant\n"
_LEAD_TOKENS = 12  # The text runs this far ahead of the speech.


class MossRealtime(MossCloner):
    default_params: PenalisedParams = PenalisedParams(
        temperature=0.8, top_k=30, top_p=0.6, repetition_penalty=1.1
    )
    only_clones = True

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        weights = Weights(folder, placement)
        self.network = RealtimeNetwork(json.loads((folder / "config.json").read_bytes()), weights)
        weights.check_all_taken()
        self._tokenizer = tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes())
        self._audio_pad, self._text_pad = map(tokenizer.tag_id, ("<|audio_pad|>", "<|text_pad|>"))
        self._before, self._after = map(tokenizer.encode_template, (_BEFORE_VOICE, _AFTER_VOICE))
        super().__init__(name, codec_folder(folder, options), placement, options)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        frames, tokens = self.reference(request, voice)[0], self._tokenizer.encode(text)
        silence = (self.network.pad_code,) * self.network.num_codebooks
        lead = min(len(tokens), _LEAD_TOKENS) - 1  # The first step reads the last of those tokens.
        prompt: list[Position] = [(token, silence) for token in self._before]
        if frames is not None:
            prompt += [(self._audio_pad, tuple(row)) for row in frames.astype(int).tolist()]
        prompt += [(token, silence) for token in self._after + tokens[:lead]]
        steps: dict[str, list[Any]] = {
            "tokens": [*tokens[lead:], self._text_pad],
            "params": [apply_extra_params(self.default_params, request).as_row()],
        }
        history = self.network.history_of(np.array([silence]))
        return Utterance(to_columns(prompt, "tokens", "rows"), prompt, steps, self.frame_limit(text), history)


def load(spec: ModelSpec) -> MossRealtime:
    return load_frame_adapter(MossRealtime, spec, fetch(spec), Options)
