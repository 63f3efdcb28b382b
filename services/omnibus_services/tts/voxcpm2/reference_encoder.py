"""What VoxCPM2 clones from: a sample that it only listens to, one that it goes on from, or both."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from torch import Tensor

from omnibus.encoders import Samples
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecState
from omnibus_services.runtime.jobs import Call, run_inline_for_result
from omnibus_services.tts.profiles import Profile, checked_tensor
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.tts.voxcpm2.network import Network
from omnibus_services.tts.voxcpm2.vae import Decoder, Encoder
from omnibus_services.voices.voice import ReferenceEncoder, Voice

_PATCHES_A_CALL = 16  # so that streams that are playing get their turn
_PROFILE_TENSORS = {
    "reference": ("ref_audio_feat",),
    "continuation": ("audio_feat",),
    "ref_continuation": ("ref_audio_feat", "audio_feat"),
}


class Settings(BaseModel, allow_inf_nan=False):
    cfg_value: float = Field(default=2.0, ge=0, le=10)
    mode: Literal["reference", "continuation", "ref_continuation"] | None = None  # of cloning a sample


@dataclass(frozen=True)
class Clip:
    patches: NDArray[np.float32]  # [count, latents, size]
    embedded: Tensor


@dataclass(frozen=True)
class Reference:
    heard: Clip | None = None
    continued: Clip | None = None
    codec_state: CodecState = field(default_factory=CodecState)


class ReferenceEncoder(ReferenceEncoder):
    def __init__(self, model: str, network: Network, encoder: Encoder, decoder: Decoder) -> None:
        self.model = model
        self.sample_rate = encoder.sample_rate
        self._network = network
        self._encoder = encoder
        self._decoder = decoder

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        """A description of the style would be read aloud in the middle of a continuation."""
        continues = (voice.ref_text or "").strip() and not (
            (request.instructions or "").strip() or request.x_vector_only_mode
        )
        return apply_extra_params(Settings(), request).mode or ("continuation" if continues else "reference")

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Reference]:
        spare, patches = -len(samples) % self._encoder.patch_samples, {}
        # What is continued must end where the sample does.
        for name, padding in {"ref_audio_feat": (0, spare), "audio_feat": (spare, 0)}.items():
            if name in _PROFILE_TENSORS[mode]:
                patches[name] = yield from self._patches(np.pad(samples, padding))
        return (yield from self.reference(patches.get("ref_audio_feat"), patches.get("audio_feat")))

    def profiled(self, profile: Profile) -> Voice:
        held = tuple(name for name in _PROFILE_TENSORS["ref_continuation"] if name in profile.tensors)
        mode = profile.mode or next(
            (m for m, names in _PROFILE_TENSORS.items() if names == held), "reference"
        )
        if mode not in _PROFILE_TENSORS:
            raise ValueError(f"its mode is {mode!r}, not one of {', '.join(_PROFILE_TENSORS)}")
        if mode != "reference" and not profile.ref_text:
            raise ValueError(f"the mode {mode} needs a ref_text")
        patches = {
            name: checked_tensor(profile, name, *self._network.patch_shape) for name in _PROFILE_TENSORS[mode]
        }
        reference = run_inline_for_result(
            self.reference(patches.get("ref_audio_feat"), patches.get("audio_feat"))
        )
        return Voice(ref_text=profile.ref_text, features=reference)

    def reference(
        self, heard: NDArray[np.float32] | None, continued: NDArray[np.float32] | None
    ) -> Generator[Call, Any, Reference]:
        clip = None if heard is None else (yield from self._clip(heard))
        if continued is None:
            return Reference(clip)
        codec_state = yield Call(self._decoder.codec_state, torch.from_numpy(continued))
        return Reference(clip, (yield from self._clip(continued)), codec_state)

    def _patches(self, samples: Samples) -> Generator[Call, Any, NDArray[np.float32]]:
        self._encoder.begin()
        size = _PATCHES_A_CALL * self._encoder.patch_samples
        patches = yield from _in_pieces(self._encoder.patches, torch.from_numpy(samples), size)
        return patches.cpu().numpy()

    def _clip(self, patches: NDArray[np.float32]) -> Generator[Call, Any, Clip]:
        embedded = yield from _in_pieces(
            self._network.embed_patches, torch.from_numpy(patches), _PATCHES_A_CALL
        )
        return Clip(patches, embedded)


def _in_pieces(run: Callable[[Tensor], Tensor], whole: Tensor, size: int) -> Generator[Call, Any, Tensor]:
    pieces = []
    for piece in torch.split(whole, size):
        pieces.append((yield Call(torch.inference_mode()(run), piece)))
    return torch.cat(pieces)
