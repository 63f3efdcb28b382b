"""Encodes reference audio for VoxCPM2: as a voice to imitate, as audio to continue, or as both."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.encoders import Samples
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.runtime.jobs import Call, run_inline_for_result
from omnibus_services.tts.profiles import Profile, validate_tensor
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.tts.voxcpm2.network import VoxCPM2Network
from omnibus_services.tts.voxcpm2.params import ExtraParams
from omnibus_services.tts.voxcpm2.vae import VoxCPM2VAEDecoder, VoxCPM2VAEEncoder
from omnibus_services.voices.voice import ReferenceEncoder, Voice

_PATCHES_PER_CALL = 16  # Short calls let the streams that are playing run in between.
_PROFILE_TENSORS = {
    "reference": ("ref_audio_feat",),
    "continuation": ("audio_feat",),
    "ref_continuation": ("ref_audio_feat", "audio_feat"),
}


@dataclass(frozen=True)
class EncodedClip:
    patches: NDArray[np.float32]  # [count, latents, size]
    embedded: Tensor


@dataclass(frozen=True)
class VoxCPM2Reference:
    ref_clip: EncodedClip | None = None
    continuation: EncodedClip | None = None
    codec_state: CodecState = field(default_factory=CodecState)


class VoxCPM2ReferenceEncoder(ReferenceEncoder):
    def __init__(
        self, model: str, network: VoxCPM2Network, encoder: VoxCPM2VAEEncoder, decoder: VoxCPM2VAEDecoder
    ) -> None:
        self.model = model
        self.sample_rate = encoder.sample_rate
        self._network = network
        self._encoder = encoder
        self._decoder = decoder

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        """Continue the audio only if there are no instructions, which a continuation would read aloud."""
        continues = (voice.ref_text or "").strip() and not (
            (request.instructions or "").strip() or request.x_vector_only_mode
        )
        return apply_extra_params(ExtraParams(), request).mode or (
            "continuation" if continues else "reference"
        )

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, VoxCPM2Reference]:
        missing, patches = -len(samples) % self._encoder.patch_samples, {}
        # A continuation must end where the audio does, so it is padded on the left.
        for name, padding in {"ref_audio_feat": (0, missing), "audio_feat": (missing, 0)}.items():
            if name in _PROFILE_TENSORS[mode]:
                patches[name] = yield from self._encode_patches(np.pad(samples, padding))
        return (yield from self.build_reference(patches.get("ref_audio_feat"), patches.get("audio_feat")))

    def voice_from_profile(self, profile: Profile) -> Voice:
        present = tuple(name for name in _PROFILE_TENSORS["ref_continuation"] if name in profile.tensors)
        mode = profile.mode or next(
            (m for m, names in _PROFILE_TENSORS.items() if names == present), "reference"
        )
        if mode not in _PROFILE_TENSORS:
            raise ValueError(f"its mode is {mode!r}, not one of {', '.join(_PROFILE_TENSORS)}")
        if mode != "reference" and not profile.ref_text:
            raise ValueError(f"the mode {mode} needs a ref_text")
        patches = {
            name: validate_tensor(profile, name, *self._network.patch_shape)
            for name in _PROFILE_TENSORS[mode]
        }
        reference = run_inline_for_result(
            self.build_reference(patches.get("ref_audio_feat"), patches.get("audio_feat"))
        )
        return Voice(ref_text=profile.ref_text, features=reference)

    def build_reference(
        self, ref_clip: NDArray[np.float32] | None, continuation: NDArray[np.float32] | None
    ) -> Generator[Call, Any, VoxCPM2Reference]:
        clip = None if ref_clip is None else (yield from self._embed_clip(ref_clip))
        if continuation is None:
            return VoxCPM2Reference(clip)
        codec_state = yield Call(self._decoder.codec_state, torch.from_numpy(continuation))
        return VoxCPM2Reference(clip, (yield from self._embed_clip(continuation)), codec_state)

    def _encode_patches(self, samples: Samples) -> Generator[Call, Any, NDArray[np.float32]]:
        self._encoder.begin()
        size = _PATCHES_PER_CALL * self._encoder.patch_samples
        patches = yield from _run_in_chunks(self._encoder.patches, torch.from_numpy(samples), size)
        return patches.cpu().numpy()

    def _embed_clip(self, patches: NDArray[np.float32]) -> Generator[Call, Any, EncodedClip]:
        embedded = yield from _run_in_chunks(
            self._network.embed_patches, torch.from_numpy(patches), _PATCHES_PER_CALL
        )
        return EncodedClip(patches, embedded)


def _run_in_chunks(
    run: Callable[[Tensor], Tensor], inputs: Tensor, size: int
) -> Generator[Call, Any, Tensor]:
    outputs = []
    for chunk in torch.split(inputs, size):
        outputs.append((yield Call(torch.inference_mode()(run), chunk)))
    return torch.cat(outputs)
