"""Ming-TTS, which invents a voice, follows a caption of one, or clones one from a sample or a vector."""

import json
from collections.abc import Generator, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from pydantic_core import from_json

from omnibus.errors import SetupError, format_list, invalid_field, quote_text
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, CodecState, StreamingDecoder
from omnibus_services.engine.layers import campplus
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import SpeechEngine, Utterance
from omnibus_services.runtime.jobs import Call
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.ming_tts.files import Options, fetch
from omnibus_services.tts.ming_tts.network import PATCH, Network
from omnibus_services.tts.ming_tts.reference_encoder import Reference, ReferenceEncoder
from omnibus_services.tts.ming_tts.vae import Decoder
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.voices.voice import Voice

_OPENING = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
_TASK = "Please generate speech based on the following description.\n"
# Number, speaker, dialect, style, pace, pitch, volume, emotion, music, and a well-known character.
_CAPTION: dict[str, Any] = {
    "序号": 1,
    "说话人": "speaker_1",
    **dict.fromkeys(("方言", "风格", "语速", "基频", "音量", "情感")),
    "BGM": dict.fromkeys(("Genre", "Mood", "Instrument", "Theme", "ENV", "SNR")),
    "IP": None,
}
_FEWEST_PATCHES, _MOST_PATCHES = 5, 200


class Settings(BaseModel, allow_inf_nan=False):
    cfg: float = Field(default=2, ge=0, le=10)


class MingTTS(CloningAdapter):
    cloner: ReferenceEncoder
    settings = Settings()
    needs_transcript = False

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
        if config["model_type"] != "dense" or config["ditar_config"]["patch_size"] == 1:
            raise SetupError(
                f"{folder} is a Ming of a layout that is not served. Serve `ming-tts`, the dense 0.5B."
            )
        sizes, vae = config["audio_tokenizer_config"], weights.part("audio.", placement.as_fp32)
        self.network = network = Network(config, weights, options)
        self.codec = Decoder(sizes, vae, network.cache.num_slots)
        cloner = ReferenceEncoder(name, folder, sizes, vae, network)
        weights.check_all_taken()
        vae.check_all_taken()
        super().__init__(
            SpeechEngine(network, StreamingDecoder(self.codec), placement),
            cloner,
            ("zh", "en"),
            instructions=True,
        )
        self.capabilities = replace(self.capabilities, embedding_length=campplus.WIDTH)
        self._placement = placement
        self._tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes())

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        _caption(request.instructions)
        if request.ref_text and voice.sample is None:
            raise invalid_field("ref_text", "It goes with a sample, not with an embedding. Leave it out.")

    def is_unconditioned(self, voice: Voice) -> bool:
        return voice.embedding is None and super().is_unconditioned(voice)

    def features_of(
        self, frames: list[CodecFrame], codec_state: CodecState
    ) -> Generator[Call, Any, Reference]:
        return (yield from self.cloner.reference(np.array(frames)))

    def utterance(
        self, request: SpeechRequest, voice: Voice, text: str, generator: torch.Generator
    ) -> Utterance:
        network, put, tokenizer = self.network, self._placement.put, self._tokenizer
        reference: Reference = voice.features or Reference(voice.embedding)
        latents = (
            np.zeros((0, network.past_shape[1]), np.float32)
            if reference.latents is None
            else reference.latents
        )
        before = [
            *tokenizer.encode_template(_OPENING),
            *tokenizer.encode(_TASK),
            *tokenizer.encode_template("  speaker_1:<|vision_start|>"),
        ]
        after = tokenizer.encode_template("<|vision_end|>\n") + tokenizer.encode(" Text input:\n")
        after += tokenizer.encode((voice.ref_text or "").strip() if len(latents) else "") + tokenizer.encode(
            text
        )
        after += tokenizer.encode_template("<|im_end|>\n<|im_start|>assistant\n")
        if caption := _caption(request.instructions):
            after += tokenizer.encode_template("{caption}<|endoftext|>", caption=caption)
        after.append(tokenizer.tag_id("<audio>"))

        first, second = (
            network.backbone.embed(torch.tensor(each, device=self._placement.device))
            for each in (before, after)
        )
        vector = reference.vector
        speaker = (
            torch.zeros_like(first[:1])
            if vector is None
            else network.speaker_in(put(torch.tensor(vector[None])))
        )
        embedded = torch.cat(
            [first, speaker, second, first[:0] if reference.embedded is None else reference.embedded]
        )
        keys: list[Hashable] = [*before, None if vector is None else vector.tobytes(), *after]
        keys += [latents[n : n + network.patch].tobytes() for n in range(0, len(latents), network.patch)]
        length, width = network.past_shape
        opening = np.pad(latents, ((length, 0), (0, 0)))[-length:]
        guidance = np.array(apply_extra_params(self.settings, request).cfg, np.float32)

        def feed(rows: list[CodecFrame]) -> tuple[NDArray[Any], ...]:
            past = np.concatenate([opening.ravel(), *rows[-length:]]).reshape(-1, width)[-length:]
            # As the makers draw it.
            noise = torch.randn(width, network.patch, generator=generator).T.contiguous().numpy()
            token = PATCH if rows or len(latents) else after[-1]
            return np.array(token), past, noise, guidance, np.array(len(rows) + 1 >= _FEWEST_PATCHES)

        limit = min(self.limit_for(text), _MOST_PATCHES * network.patch)
        return Utterance(
            [embedded[:-1]], keys[:-1], feed, limit, frames_of=lambda rows: list(rows[-1].reshape(-1, width))
        )


def _caption(instructions: str | None) -> str:
    """A JSON object fills the form that the model was trained on. Other text goes as it is."""
    if not (text := (instructions or "").strip()).startswith("{"):
        return text
    try:
        fields = from_json(text)
    except ValueError as error:
        raise invalid_field(
            "instructions", f"Its JSON is broken ({error}). Mend it, or send plain text."
        ) from None
    for key in fields.keys() - _CAPTION.keys():
        raise invalid_field(
            "instructions", f"There is no key {quote_text(key)}. The keys: {format_list(_CAPTION)}."
        )
    return json.dumps({"audio_sequence": [_CAPTION | fields]}, ensure_ascii=False)


def load(spec: ModelSpec) -> MingTTS:
    return load_frame_adapter(MingTTS, spec, fetch(spec), Options, "Ming-TTS")
