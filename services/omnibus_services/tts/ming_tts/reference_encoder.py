"""What a sample gives: a speaker's vector, and latents from which the speech goes on."""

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
from omnibus_services.tts.ming_tts.network import Network
from omnibus_services.tts.ming_tts.vae import encoder
from omnibus_services.voices.voice import ReferenceEncoder, Voice

_PATCHES_A_CALL = 8


@dataclass(frozen=True)
class Reference:
    vector: NDArray[np.float32] | None = None
    latents: NDArray[np.float32] | None = None  # whole patches of them
    embedded: Tensor | None = None  # a row a patch


class ReferenceEncoder(ReferenceEncoder):
    def __init__(
        self, model: str, folder: Path, sizes: dict[str, Any], weights: Weights, network: Network
    ) -> None:
        self.model, self.sample_rate = model, sizes["sample_rate"]
        self._network = network
        self._speaker = campplus.CamPlusPlus(folder)
        self._conv_state = ConvState(weights.placement, 0)
        self._layers = encoder(self._conv_state, sizes, weights)
        self._patch_samples = sizes["enc_kwargs"]["input_dim"] * sizes["patch_size"] * network.patch

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        return "latents" if (voice.ref_text or "").strip() and not request.x_vector_only_mode else "vector"

    def preprocess(self, samples: Samples) -> tuple[Samples, NDArray[np.float32]]:
        return samples, self._speaker(resample(samples, self.sample_rate, campplus.RATE))

    def encode(
        self, heard: tuple[Samples, NDArray[np.float32]], mode: str
    ) -> Generator[Call, Any, Reference]:
        samples, vector = heard
        if mode == "vector":
            return Reference(vector)
        padded = np.pad(samples, (0, -len(samples) % self._patch_samples))
        both = yield from encode_in_chunks(
            self._layers, self._conv_state, padded, _PATCHES_A_CALL * self._patch_samples
        )
        means, scales = torch.from_numpy(both).chunk(2, -1)
        # The model was trained on draws. One seed keeps a sample's voice the same.
        noise = torch.randn(means.T.shape, generator=make_generator(0)).T
        return (yield from self.reference((means + (softplus(scales) + 1e-4) * noise).numpy(), vector))

    def reference(
        self, latents: NDArray[np.float32], vector: NDArray[np.float32] | None = None
    ) -> Generator[Call, Any, Reference]:
        patches = torch.from_numpy(latents).reshape(-1, self._network.patch, latents.shape[-1])
        return Reference(
            vector, latents, (yield Call(torch.inference_mode()(self._network.embed_patches), patches))
        )
