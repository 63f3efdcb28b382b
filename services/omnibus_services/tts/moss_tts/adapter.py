"""MOSS-TTS, prompted with a form in a user's turn."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import SpeechEngine, Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_name
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_cache import max_slots
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.moss_tts.codec import Decoder, Encoder, quantizer_of
from omnibus_services.tts.moss_tts.files import Options, codec_folder, fetch, is_local
from omnibus_services.tts.moss_tts.network import DelayNetwork, LocalNetwork
from omnibus_services.tts.sampling_params import SamplingOptions, apply_extra_params
from omnibus_services.voices.voice import Voice

_LANGUAGES = "ar cs da de el en es fa fi fr he hi hu it ja ko mk ms nl pl pt ro ru sv sw th tl tr vi yue zh"
_OPENING = ("user\n", "<user_inst>\n- Reference(s):\n")
_FORM = (
    "\n- Instruction:\n{}\n- Tokens:\nNone\n- Quality:\nNone\n- Sound Event:\nNone\n- Ambient Sound:\nNone"
    "\n- Language:\n{}\n- Text:\n"
)


class MossTTS(CloningAdapter):
    settings: SamplingOptions = SamplingOptions(temperature=1.7, top_k=25, top_p=0.8)
    needs_transcript = False
    tags = r"\[pause [\d.]+s\]"

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        self._config = config = json.loads((folder / "config.json").read_bytes())
        # The codec is large, so it comes first: the cache is sized by the memory that is left.
        codec = codec_folder(folder, config, options)
        sizes, codec_weights = (
            json.loads((codec / "config.json").read_bytes()),
            Weights(codec, placement.as_fp32),
        )
        quantizer = quantizer_of(codec_weights, config["n_vq"])
        self.codec = Decoder(sizes, codec_weights, quantizer, max_slots(placement, options))
        cloner = Encoder(name, sizes, codec_weights, quantizer)
        codec_weights.check_all_taken()
        weights = Weights(folder, placement)
        self.network = (LocalNetwork if is_local(config) else DelayNetwork)(config, weights, options)
        weights.check_all_taken()
        super().__init__(
            SpeechEngine(self.network, StreamingDecoder(self.codec), placement),
            cloner,
            _LANGUAGES.split(),
            instructions=True,
        )
        self._tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes())
        self.add_profiles(options, "moss_tts", list(self.codec.codebooks.sizes))

    def utterance(
        self, request: SpeechRequest, voice: Voice, text: str, generator: torch.Generator
    ) -> Utterance:
        network, frames = self.network, self.reference(request, voice)[0]
        start, end, slot = (self._config[f"audio_{name}_token_id"] for name in ("start", "end", "user_slot"))
        form = _FORM.format((request.instructions or "").strip() or None, language_name(request.language))
        rest, prompt = (
            (form, text, "\n</user_inst>"),
            self._tokens(self._tokenizer.encode_template("<|im_start|>")),
        )
        if frames is None:
            prompt += self._words(*_OPENING, "None", *rest)
        else:
            prompt += self._words(*_OPENING, "" if is_local(self._config) else "[S1]:\n") + self._tokens(
                [start]
            )
            prompt += [(slot, tuple(row)) for row in network.rows_of(frames).astype(int).tolist()]
            prompt += self._tokens([end]) + self._words(*rest)
        prompt += self._tokens(self._tokenizer.encode_template("<|im_end|>\n<|im_start|>assistant\n"))
        settings = apply_extra_params(self.settings, request)
        ending = SamplingOptions(
            temperature=network.ending_temperature if settings.temperature else 0, top_k=0, top_p=1
        )

        def feed(rows: list[CodecFrame]) -> tuple[NDArray[Any], ...]:
            return np.vstack(
                [ending.rows(1, generator), settings.rows(network.num_codebooks, generator)]
            ), *network.fed(rows, start)

        return Utterance(to_columns(prompt), prompt, feed, self.limit_for(text), frames_of=network.frames_of)

    def _words(self, *pieces: str) -> list[Position]:
        """The local variant was trained on its pieces tokenized one by one."""
        parts = pieces if is_local(self._config) else ["".join(pieces)]
        return self._tokens([token for part in parts for token in self._tokenizer.encode(part)])

    def _tokens(self, tokens: list[int]) -> list[Position]:
        return [(token, (self.network.blank,) * self.network.num_codebooks) for token in tokens]


def load(spec: ModelSpec) -> MossTTS:
    return load_frame_adapter(MossTTS, spec, fetch(spec), Options, "MOSS-TTS")
