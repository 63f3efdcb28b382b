"""Implements the image decoder: flow matching in a VAE's latent space, with autoguidance by a weaker
transformer.
"""

import json
import logging
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from omnibus.protocol.requests.decoders import ImageDecoderRequest
from omnibus_services.engine.diffusion.denoiser import Conditioning, Denoiser
from omnibus_services.engine.diffusion.guidance import apply_guidance
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.device import Placement, check_finite, choose_placement, make_generator
from omnibus_services.engine.loading.weights import Weights, load_network, silence_logging
from omnibus_services.omni.hyperclovax.aspect_ratios import GRID, SIZES
from omnibus_services.omni.hyperclovax.files import fetch
from omnibus_services.omni.hyperclovax.flux import FluxTransformer
from omnibus_services.runtime.jobs import Call, run_inline_for_result
from omnibus_services.spec import ModelSpec

DEFAULT_STEPS, DEFAULT_GUIDANCE_SCALE = 50, 0.75
_VAE_SCALE_FACTOR = 8
_MAX_BATCH = 4  # One image is 9,216 tokens, which nearly saturates a GPU.

log = logging.getLogger(__name__)


class HyperClovaxImageDecoder:
    max_jobs = 2 * _MAX_BATCH
    codes_per_image = GRID * GRID
    sizes = SIZES

    def __init__(self, folder: Path, placement: Placement) -> None:
        self._placement = placement
        self.flows = [
            FluxTransformer(json.loads((part / "config.json").read_bytes()), _load_weights(part, placement))
            for part in (folder / "transformer", folder / "transformer2")
            if part.exists()
        ]
        embedder = _load_weights(folder / "token_embedder", placement)
        self._embed = Embedding(embedder.take("vocab_embeddings"), placement)
        embedder.check_all_taken("uncond_embedding")
        self.codebook_size = len(self._embed.rows)
        self._vae = load_network(diffusers.AutoencoderKL, folder / "vae", placement)
        self._scheduler_config = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(
            folder / "scheduler"
        ).config
        self._denoiser = Denoiser(self._velocity, _MAX_BATCH)

    def decode(
        self, request: ImageDecoderRequest, width: int, height: int
    ) -> Generator[Any, Any, NDArray[np.uint8]]:
        flow, generator = self.flows[0], make_generator(request.seed)
        shape = (
            1,
            flow.channels // flow.patch_size**2,
            height // _VAE_SCALE_FACTOR,
            width // _VAE_SCALE_FACTOR,
        )
        noise = pixel_unshuffle(self._placement.put(torch.randn(shape, generator=generator)), flow.patch_size)
        conditioning = yield Call(partial(self._encode_conditioning, request), noise.shape[2:])
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(self._scheduler_config)
        scheduler.set_timesteps(request.num_inference_steps or DEFAULT_STEPS, self._placement.device)
        latents = yield from self._denoiser.denoise(noise, conditioning, scheduler, generator)
        pixels: NDArray[np.uint8] = yield Call(self._decode_latents, pixel_shuffle(latents, flow.patch_size))
        return pixels

    @torch.inference_mode()
    def _encode_conditioning(self, request: ImageDecoderRequest, grid: tuple[int, int]) -> Conditioning:
        """Unguided requests get no inputs for the weaker flow, so they form separate batches."""
        guidance = DEFAULT_GUIDANCE_SCALE if request.guidance_scale is None else request.guidance_scale
        embedded = self._embed(torch.tensor(request.codes, device=self._placement.device))
        tensors = [
            tensor
            for flow in self.flows[: 2 if guidance else 1]
            for tensor in flow.condition(embedded, *grid)
        ]
        return Conditioning((embedded.new_full((1, 1, 1, 1), guidance), *tensors), guidance=1)

    def _velocity(self, latents: Tensor, timesteps: Tensor, guidance: Tensor, *conditions: Tensor) -> Tensor:
        # The reference pipeline truncates the timesteps too.
        times = timesteps.trunc() / self._scheduler_config.num_train_timesteps
        velocity = self.flows[0](latents, times, *conditions[:2])
        if conditions[2:]:
            # The reference implementation's scale is 0 for no guidance, where the usual scale is 1.
            velocity = apply_guidance(velocity, self.flows[1](latents, times, *conditions[2:]), 1 + guidance)
        return velocity

    @torch.inference_mode()
    def _decode_latents(self, latents: Tensor) -> NDArray[np.uint8]:
        config = self._vae.config
        image = self._vae.decode(latents / config.scaling_factor + (config.shift_factor or 0)).sample[0]
        levels = check_finite(image.float().permute(1, 2, 0).cpu().numpy()).clip(-1, 1)
        return np.array((levels + 1) / 2 * 255, np.uint8)


def _load_weights(part: Path, placement: Placement) -> Weights:
    tensors = {
        name: tensor for file in part.glob("*.safetensors") for name, tensor in load_file(file).items()
    }
    return Weights(part, placement, tensors)


def load(spec: ModelSpec) -> HyperClovaxImageDecoder:
    silence_logging(diffusers)
    # Packed weights are faster for a few rows, and here there are thousands.
    folder, placement = fetch(spec), replace(choose_placement(spec, gpu_dtype=torch.bfloat16), packed=False)
    decoder = HyperClovaxImageDecoder(folder, placement)
    if len(decoder.flows) < 2:
        log.warning("%s has no transformer2, so guidance_scale does nothing.", folder)
    run_inline_for_result(
        decoder.decode(
            ImageDecoderRequest(codes=[0] * decoder.codes_per_image, num_inference_steps=1), 64, 64
        )
    )
    return decoder
