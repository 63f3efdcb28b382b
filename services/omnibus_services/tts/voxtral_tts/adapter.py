"""Implements Voxtral TTS's adapter, for its built-in speakers.

The open weights lack the encoder that cloning needs.
"""

import base64
import json
from pathlib import Path
from typing import Any

import tiktoken
import torch
from pydantic import BaseModel, Field

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.engine.transformer import META_LLAMA_KEYS
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_code
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.tts.voxtral_tts.codec import VoxtralCodecDecoder
from omnibus_services.tts.voxtral_tts.files import WEIGHTS, Options, fetch
from omnibus_services.tts.voxtral_tts.network import AUDIO_TOKEN, VoxtralNetwork
from omnibus_services.tts.voxtral_tts.text import prepare_text, spell_amounts
from omnibus_services.voices.voice import TTSCapabilities, Voice

_LANGUAGES = ("en", "fr", "es", "de", "it", "pt", "nl", "ar", "hi")


class ExtraParams(BaseModel, allow_inf_nan=False):
    cfg_alpha: float = Field(default=1.2, ge=0, le=10)


class VoxtralTTS(FrameAdapter):
    default_params = ExtraParams()
    cloning_advice = "Its open weights have no encoder. Name one of its own voices."
    spell, prepare_text = staticmethod(spell_amounts), staticmethod(prepare_text)

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        params = json.loads((folder / "params.json").read_bytes())
        weights = Weights(folder / WEIGHTS, placement)
        weights.rename({r"^mm_audio_embeddings\.": "", r"^(layers|norm)\.": r"model.\1."} | META_LLAMA_KEYS)
        sizes, codec_weights = params["multimodal"]["audio_tokenizer_args"], weights.part("audio_tokenizer.")
        self.network = VoxtralNetwork(params, weights)
        self.codec = VoxtralCodecDecoder(sizes, codec_weights, max_slots(placement, options))
        weights.skip("output.", "acoustic_transformer.time_embedding.")
        codec_weights.skip("input_proj.", "encoder_blocks.")
        weights.check_all_taken()
        codec_weights.check_all_taken()
        super().__init__(build_engine(self.network, StreamingDecoder(self.codec), placement, options))

        self._device = placement.device
        self._load_tokenizer(json.loads((folder / "tekken.json").read_bytes()))
        self._voices = {
            voice.lower(): placement.put(
                torch.load(folder / "voice_embedding" / f"{voice}.pt", "cpu", weights_only=True)
            )
            for voice in sizes["voice"]
        }
        self.capabilities = TTSCapabilities(tuple(self._voices), _LANGUAGES, self.engine.frame_rate)

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        """The name of a voice that is not English starts with its language."""
        prefix = (voice.name or "").partition("_")[0]
        return language_code(request.language) or (prefix if prefix in _LANGUAGES else "und")

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        special, network, speaker = self._special_tokens, self.network, self._voices[voice.name or ""]
        prefix = [special["<s>"], special["[BEGIN_AUDIO]"]]
        text_tokens = [token + self._num_special_tokens for token in self._encoding.encode_ordinary(text)]
        suffix = [special["[NEXT_AUDIO_TEXT]"], *text_tokens, special["[REPEAT_AUDIO_TEXT]"]]
        prefix_embedded, suffix_embedded = (
            network.embed_tokens(torch.tensor(tokens, device=self._device)) for tokens in (prefix, suffix)
        )
        steps: dict[str, list[Any]] = {
            "tokens": [special["[BEGIN_AUDIO]"], AUDIO_TOKEN],
            "guidance_scale": [apply_extra_params(self.default_params, request).cfg_alpha],
        }
        keys = [*prefix, *[voice.name] * len(speaker), *suffix]
        return Utterance(
            {"embedded": torch.cat([prefix_embedded, speaker, suffix_embedded])},
            keys,
            steps,
            self.frame_limit(text),
        )

    def _load_tokenizer(self, tekken: dict[str, Any]) -> None:
        """Load the Tekken tokenizer, in which the ids of the special tokens come before those of text."""
        config = tekken["config"]
        self._num_special_tokens: int = config["default_num_special_tokens"]
        self._special_tokens = {tag["token_str"]: tag["rank"] for tag in tekken["special_tokens"]}
        vocabulary = tekken["vocab"][: config["default_vocab_size"] - self._num_special_tokens]
        ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in vocabulary}
        self._encoding = tiktoken.Encoding(
            "tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={}
        )


def load(spec: ModelSpec) -> VoxtralTTS:
    return load_frame_adapter(VoxtralTTS, spec, fetch(spec), Options)
