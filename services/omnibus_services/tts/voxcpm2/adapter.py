"""Implements VoxCPM2's adapter. It samples a voice, follows a description, or clones reference audio."""

import json
import re
from collections.abc import Generator, Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.runtime.jobs import Call
from omnibus_services.spec import ModelSpec
from omnibus_services.text.words import join_sentences
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_inputs import true_from_step
from omnibus_services.tts.frame_loader import load_frame_adapter, load_precomputed_voices
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.tts.voxcpm2.files import VAE_FILES, Options, fetch
from omnibus_services.tts.voxcpm2.network import AUDIO_TOKEN, VoxCPM2Network
from omnibus_services.tts.voxcpm2.params import ExtraParams
from omnibus_services.tts.voxcpm2.reference_encoder import VoxCPM2Reference, VoxCPM2ReferenceEncoder
from omnibus_services.tts.voxcpm2.vae import VoxCPM2VAEDecoder, VoxCPM2VAEEncoder
from omnibus_services.voices.voice import Voice

_LANGUAGES = "ar da de el en es fi fr he hi id it ja km ko lo ms my nl no pl pt ru sv sw th tl tr vi zh"
_AUDIO_START, _REF_AUDIO_START, _REF_AUDIO_END = 101, 103, 104
_MIN_PATCHES = 4
# The reference implementation allows this many patches, which is nearly a second for each token.
_PATCHES_PER_TOKEN, _EXTRA_PATCHES = 6, 10
_CHINESE_WORD = re.compile("[\u4e00-\u9fff]{2,}")


class VoxCPM2(CloningAdapter):
    cloner: VoxCPM2ReferenceEncoder
    default_params = ExtraParams()
    needs_transcript = False

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        weights = Weights(folder, placement)
        self.network = network = VoxCPM2Network(config, weights, options)
        weights.check_all_taken()
        vae_file = next(folder / file for file in VAE_FILES if (folder / file).exists())
        vae = Weights(vae_file, placement.as_fp32)
        sizes = config.get("audio_vae_config") or {}
        self.codec = VoxCPM2VAEDecoder(sizes, vae, max_slots(placement, options), network.patch_shape)
        cloner = VoxCPM2ReferenceEncoder(
            name, network, VoxCPM2VAEEncoder(sizes, vae, network.patch_shape[0]), self.codec
        )
        vae.check_all_taken("fc_logvar.weight_g", "fc_logvar.weight_v", "fc_logvar.bias")
        engine = build_engine(network, StreamingDecoder(self.codec), placement, options)
        super().__init__(engine, cloner, _LANGUAGES.split(), instructions=True)

        self.frame_format = FrameFormat(self.codec.frame_width)
        self._placement = placement
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # A caller's "<|audio_start|>" is plain text.
        self.use_profiles(load_precomputed_voices(options, "voxcpm2", cloner.voice_from_profile))

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        mode = apply_extra_params(ExtraParams(), request).mode
        if mode and self.is_unconditioned(voice):
            raise invalid_field(
                "ref_audio", f"The mode {mode} clones. Send a sample, or name a stored voice."
            )
        if mode and voice.sample is None:
            raise invalid_field("extra_params", "A precomputed voice has its own mode. Leave `mode` out.")
        if mode not in (None, "reference") and not (voice.ref_text or "").strip():
            raise invalid_field("ref_text", f"The mode {mode} needs what the sample says.")
        if mode not in (None, "reference") and (request.instructions or "").strip():
            raise unsupported_field("instructions", f"The mode {mode} takes its style from the sample alone.")

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        voice = self._profiles.get(voice.name or "", voice)
        reference: VoxCPM2Reference = voice.features or VoxCPM2Reference()
        if style := " ".join(re.sub("[()（）]", " ", request.instructions or "").split()):
            text, reference = (
                f"({style}){text}",
                VoxCPM2Reference(reference.ref_clip or reference.continuation),
            )
        ref_clip, continuation = reference.ref_clip, reference.continuation
        tokens = (
            [_REF_AUDIO_START, *[AUDIO_TOKEN] * len(ref_clip.patches), _REF_AUDIO_END] if ref_clip else []
        )
        tokens += [
            *self._tokenize(join_sentences((voice.ref_text or "").strip(), text) if continuation else text),
            _AUDIO_START,
        ]
        tokens += [AUDIO_TOKEN] * len(continuation.patches) if continuation else []

        clips = [clip for clip in (ref_clip, continuation) if clip]
        patches = iter([patch for clip in clips for patch in clip.patches])
        keys: list[Hashable] = [
            next(patches).tobytes() if token == AUDIO_TOKEN else token for token in tokens
        ]
        embedded = self._placement.put(torch.zeros(len(tokens), self.network.width))
        if clips:
            embedded[torch.tensor(tokens) == AUDIO_TOKEN] = torch.cat([clip.embedded for clip in clips])
        steps: dict[str, list[Any]] = {
            "tokens": [tokens[-1], AUDIO_TOKEN],
            "guidance_scale": [apply_extra_params(ExtraParams(), request).cfg_value],
            "may_end": true_from_step(_MIN_PATCHES - 1),
        }
        return Utterance(
            {"tokens": torch.tensor(tokens[:-1]), "embedded_patches": embedded[:-1]},
            keys[:-1],
            steps,
            _PATCHES_PER_TOKEN * len(self._tokenize(text)) + _EXTRA_PATCHES,
            continuation.patches[-1].ravel() if continuation else 0,
            reference.codec_state,
        )

    def features_of(self, frames: NDArray[np.float32]) -> Generator[Call, Any, VoxCPM2Reference]:
        return (yield from self.cloner.build_reference(frames.reshape(-1, *self.network.patch_shape), None))

    def _tokenize(self, text: str) -> list[int]:
        """The model was trained on Chinese a character at a time, though its vocabulary has words."""
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        token_to_id = self._tokenizer.token_to_id
        tokens: list[int] = []
        for token, piece in zip(encoded.ids, encoded.tokens, strict=True):
            word = piece.replace("▁", "")
            known = [found for part in (word, *word) if (found := token_to_id(part)) is not None]
            tokens += known[1:] if _CHINESE_WORD.fullmatch(word) and len(known) > len(word) else [token]
        return tokens


def load(spec: ModelSpec) -> VoxCPM2:
    return load_frame_adapter(VoxCPM2, spec, fetch(spec), Options)
