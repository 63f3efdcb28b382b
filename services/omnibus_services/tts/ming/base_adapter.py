"""Implements the adapter that every Ming speech model shares.

It samples a voice, follows a caption, or clones reference audio or an x-vector.
"""

from collections.abc import Generator, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from omnibus.errors import invalid_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.layers import campplus
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_inputs import true_from_step
from omnibus_services.tts.frame_options import FrameOptions
from omnibus_services.tts.ming.caption import build_caption
from omnibus_services.tts.ming.network import AUDIO_TOKEN, MingNetwork
from omnibus_services.tts.ming.reference_encoder import MingReference, MingReferenceEncoder
from omnibus_services.tts.ming.vae import MingVAEDecoder
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.voices.voice import Voice

_TASK = "Please generate speech based on the following description.\n"
_MAX_PATCHES = 200


class ExtraParams(BaseModel, allow_inf_nan=False):
    cfg: float = Field(default=2, ge=0, le=10)


class MingAdapter(CloningAdapter):
    cloner: MingReferenceEncoder
    default_params = ExtraParams()
    needs_transcript = False
    # Each pair is what stands before and after a part of the prompt.
    user_turn = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
    )
    speaker_tags = ("<|vision_start|>", "<|vision_end|>")
    caption_end = "<|endoftext|>"
    plain_text_is_style = False  # If true, instructions that are not JSON go into the caption too.
    min_patches = 5
    encoder_class = MingReferenceEncoder
    tokenizer_file = "tokenizer.json"

    def __init__(
        self,
        name: str,
        folder: Path,
        config: dict[str, Any],
        weights: Weights,
        vae: Weights,
        options: FrameOptions,
    ) -> None:
        """`config` and the tensors have the dense model's names."""
        sizes, placement = config["audio_tokenizer_config"], weights.placement
        self.network = network = MingNetwork(config, weights)
        self.codec = MingVAEDecoder(sizes, vae, max_slots(placement, options))
        cloner = self.encoder_class(name, folder, sizes, vae, network)
        weights.check_all_taken()
        vae.check_all_taken()
        super().__init__(
            build_engine(network, StreamingDecoder(self.codec), placement, options),
            cloner,
            ("zh", "en"),
            instructions=True,
        )
        self.capabilities = replace(self.capabilities, embedding_length=campplus.WIDTH)
        self.frame_format = FrameFormat(self.codec.frame_width, patch_size=network.patch_size)
        self._placement = placement
        self._tokenizer = PromptTokenizer((folder / self.tokenizer_file).read_bytes())

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        build_caption(request.instructions)
        if request.ref_text and voice.sample is None:
            raise invalid_field("ref_text", "It goes only with a sample. Leave it out.")

    def is_unconditioned(self, voice: Voice) -> bool:
        return voice.embedding is None and super().is_unconditioned(voice)

    def features_of(self, frames: NDArray[np.float32]) -> Generator[Call, Any, MingReference]:
        return (yield from self.cloner.build_reference(frames))

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        network, put, tokenizer = self.network, self._placement.put, self._tokenizer
        voice = self._profiles.get(voice.name or "", voice)
        transcript = (voice.ref_text or "").strip()
        reference: MingReference = voice.features or MingReference(voice.embedding)
        latents = (
            np.zeros((0, network.latent_dim), np.float32) if reference.latents is None else reference.latents
        )
        # Only a clip with its transcript is part of the prompt.
        patches = reference.embedded if transcript else None
        prefix = [
            *tokenizer.encode_template(self.user_turn[0]),
            *tokenizer.encode(_TASK),
            *tokenizer.encode_template(f"  speaker_1:{self.speaker_tags[0]}"),
        ]
        suffix = tokenizer.encode_template(f"{self.speaker_tags[1]}\n") + tokenizer.encode(" Text input:\n")
        suffix += tokenizer.encode("" if patches is None else transcript)
        suffix += tokenizer.encode(text)
        suffix += tokenizer.encode_template(self.user_turn[1])
        if caption := build_caption(request.instructions, self.plain_text_is_style):
            suffix += [*tokenizer.encode(caption), tokenizer.tag_id(self.caption_end)]
        suffix.append(tokenizer.tag_id("<audio>"))

        prefix_embedded, suffix_embedded = (
            network.backbone.embed(torch.tensor(tokens, device=self._placement.device))
            for tokens in (prefix, suffix)
        )
        xvector = reference.xvector
        speaker = (
            torch.zeros_like(prefix_embedded[:1])
            if xvector is None
            else network.speaker_proj(put(torch.tensor(xvector[None])))
        )
        embedded = torch.cat([prefix_embedded, speaker, suffix_embedded])
        keys: list[Hashable] = [*prefix, None if xvector is None else xvector.tobytes(), *suffix]
        if patches is not None:
            embedded = torch.cat([embedded, patches])
            keys += [patch.tobytes() for patch in np.split(latents, len(patches))]
        limit = min(self.frame_limit(text), _MAX_PATCHES * network.patch_size)
        length = network.history_shape[0] * network.patch_size
        history = np.pad(latents, ((length, 0), (0, 0)))[-length:].reshape(network.history_shape)
        steps: dict[str, list[Any]] = {
            "tokens": [suffix[-1] if patches is None else AUDIO_TOKEN, AUDIO_TOKEN],
            "cfg": [apply_extra_params(self.default_params, request).cfg],
            "may_end": true_from_step(self.min_patches - 1),
        }
        return Utterance(
            {"embedded": embedded[:-1]},
            keys[:-1],
            steps,
            limit,
            history,
            frames_of=lambda rows: list(rows[-1].reshape(-1, network.latent_dim)),
        )
