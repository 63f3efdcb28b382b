"""Voxtral TTS, in its checkpoint's speakers. The open weights lack the encoder that cloning needs."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from omnibus.errors import unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import SpeechEngine, Utterance
from omnibus_services.engine.transformer import META_LLAMA_KEYS
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.tts.voxtral_tts.codec import Decoder
from omnibus_services.tts.voxtral_tts.files import WEIGHTS, Options, fetch
from omnibus_services.tts.voxtral_tts.network import FRAME, Network
from omnibus_services.voices.voice import TTSCapabilities, Voice


class Settings(BaseModel, allow_inf_nan=False):
    cfg_alpha: float = Field(default=1.2, ge=0, le=10)


class VoxtralTTS(FrameAdapter):
    settings = Settings()
    cloning_advice = "Its open weights have no encoder. Name one of its own voices."

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        params, weights = (
            json.loads((folder / "params.json").read_bytes()),
            Weights(folder / WEIGHTS, placement),
        )
        weights.rename({r"^mm_audio_embeddings\.": "", r"^(layers|norm)\.": r"model.\1."} | META_LLAMA_KEYS)
        sizes, codec_weights = params["multimodal"]["audio_tokenizer_args"], weights.part("audio_tokenizer.")
        self.network = Network(params, weights, options)
        self.codec = Decoder(sizes, codec_weights, self.network.cache.num_slots)
        weights.skip("output.", "acoustic_transformer.time_embedding.")
        codec_weights.skip("input_proj.", "encoder_blocks.")
        weights.check_all_taken()
        codec_weights.check_all_taken()
        super().__init__(SpeechEngine(self.network, StreamingDecoder(self.codec), placement))

        self._device = placement.device
        self._read_tekken(json.loads((folder / "tekken.json").read_bytes()))
        self._voices = {
            voice.lower(): placement.put(
                torch.load(folder / "voice_embedding" / f"{voice}.pt", "cpu", weights_only=True)
            )
            for voice in sizes["voice"]
        }
        languages = ("en", "fr", "es", "de", "it", "pt", "nl", "ar", "hi")
        self.capabilities = TTSCapabilities(tuple(self._voices), languages, self.engine.frame_rate)

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if request.task_type == "Base" or request.ref_text:
            field = "ref_text" if request.ref_text else "task_type"
            raise unsupported_field(field, f"This model cannot clone a voice. {self.cloning_advice}")

    def utterance(
        self, request: SpeechRequest, voice: Voice, text: str, generator: torch.Generator
    ) -> Utterance:
        tags, network, speaker = self._tags, self.network, self._voices[voice.name or ""]
        opening = [tags["<s>"], tags["[BEGIN_AUDIO]"]]
        words = [token + self._first_word for token in self._encoding.encode_ordinary(text)]
        rest = [tags["[NEXT_AUDIO_TEXT]"], *words, tags["[REPEAT_AUDIO_TEXT]"]]
        before, after = (
            network.words(torch.tensor(tokens, device=self._device)) for tokens in (opening, rest)
        )
        guidance = np.array(apply_extra_params(self.settings, request).cfg_alpha, np.float32)

        def feed(frames: list[CodecFrame]) -> tuple[NDArray[Any], ...]:
            token, frame = (
                (FRAME, frames[-1])
                if frames
                else (tags["[BEGIN_AUDIO]"], np.zeros(1 + network.values, np.float32))
            )
            return np.array(token), frame, torch.randn(network.values, generator=generator).numpy(), guidance

        keys = [*opening, *[voice.name] * len(speaker), *rest]
        return Utterance([torch.cat([before, speaker, after])], keys, feed, self.limit_for(text))

    def _read_tekken(self, tekken: dict[str, Any]) -> None:
        """Its tags have the first numbers, and its words follow."""
        config = tekken["config"]
        self._first_word: int = config["default_num_special_tokens"]
        self._tags = {tag["token_str"]: tag["rank"] for tag in tekken["special_tokens"]}
        words = tekken["vocab"][: config["default_vocab_size"] - self._first_word]
        ranks = {base64.b64decode(word["token_bytes"]): word["rank"] for word in words}
        self._encoding = tiktoken.Encoding(
            "tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={}
        )


def load(spec: ModelSpec) -> VoxtralTTS:
    return load_frame_adapter(VoxtralTTS, spec, fetch(spec), Options, "Voxtral TTS")
