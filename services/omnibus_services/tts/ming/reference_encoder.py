"""Encodes reference audio into an x-vector, and into latents that the speech continues."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

from omnibus.encoders import Samples
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.streaming import encode_in_chunks
from omnibus_services.engine.layers import campplus
from omnibus_services.engine.layers.features import resample
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.ming.network import MingNetwork
from omnibus_services.tts.ming.vae import build_encoder
from omnibus_services.voices.voice import ReferenceEncoder, Voice

_PATCHES_PER_CALL = 8


@dataclass(frozen=True)
class MingReference:
    xvector: NDArray[np.float32] | None = None
    latents: NDArray[np.float32] | None = None  # These fill whole patches.
    embedded: Tensor | None = None  # This has one row for each patch.


class MingReferenceEncoder(ReferenceEncoder):
    pads_start = False  # Silence fills a clip's last patch, or with this its first.

    def __init__(
        self, model: str, folder: Path, sizes: dict[str, Any], weights: Weights, network: MingNetwork
    ) -> None:
        self.model, self.sample_rate = model, sizes["sample_rate"]
        self._network = network
        self._speaker_encoder = campplus.CamPlusPlus(folder)
        self._conv_state = ConvState(weights.placement, 0)
        self._layers = build_encoder(self._conv_state, sizes, weights)
        self._patch_samples = sizes["enc_kwargs"]["input_dim"] * sizes["patch_size"] * network.patch_size

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        return "latents" if (voice.ref_text or "").strip() and not request.x_vector_only_mode else "vector"

    def preprocess(self, samples: Samples) -> tuple[Samples, NDArray[np.float32]]:
        return samples, self._speaker_encoder(resample(samples, self.sample_rate, campplus.RATE))

    def encode(
        self, inputs: tuple[Samples, NDArray[np.float32]], mode: str
    ) -> Generator[Call, Any, MingReference]:
        samples, xvector = inputs
        if mode == "vector":
            return MingReference(xvector)
        missing = -len(samples) % self._patch_samples
        padded = np.pad(samples, (missing, 0) if self.pads_start else (0, missing))
        moments = yield from encode_in_chunks(
            self._layers, self._conv_state, padded, _PATCHES_PER_CALL * self._patch_samples
        )
        means, scales = torch.from_numpy(moments).chunk(2, -1)
        # The model was trained on sampled latents. A fixed seed keeps the voice of a reference the same.
        noise = torch.randn(means.T.shape, generator=make_generator(0)).T
        return (yield from self.build_reference((means + (softplus(scales) + 1e-4) * noise).numpy(), xvector))

    def build_reference(
        self, latents: NDArray[np.float32], xvector: NDArray[np.float32] | None = None
    ) -> Generator[Call, Any, MingReference]:
        patches = torch.from_numpy(latents).reshape(-1, self._network.patch_size, latents.shape[-1])
        return MingReference(
            xvector, latents, (yield Call(torch.inference_mode()(self._network.embed_patches), patches))
        )
