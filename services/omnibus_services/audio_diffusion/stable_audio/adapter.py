"""Runs Stable Audio Open: encodes the text, denoises a fixed-length latent, and decodes part of it."""

import copy
import warnings
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus.errors import invalid_field
from omnibus.protocol.frames import Audio, End, Usage
from omnibus.protocol.requests.sound import SoundRequest
from omnibus_services.audio_diffusion.adapter import SoundCapabilities
from omnibus_services.audio_diffusion.stable_audio.files import Options, fetch
from omnibus_services.audio_diffusion.stable_audio.network import StableAudioDiT, decoder_layers
from omnibus_services.engine.codec.chunked_decode import decode_chunk
from omnibus_services.engine.diffusion.denoiser import Conditioning, Denoiser
from omnibus_services.engine.loading.device import Placement, check_finite, choose_placement, make_generator
from omnibus_services.engine.loading.diffusers_loader import load_pipeline
from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner
from omnibus_services.runtime.jobs import Call, Job, run_inline
from omnibus_services.spec import ModelSpec

DEFAULT_STEPS = 100
DEFAULT_GUIDANCE_SCALE = 7.0
# Chunk sizes are in latent frames. A CPU gains from staying in its cache, and a GPU from few launches.
CPU_CHUNK, GPU_CHUNK = 32, 256

# The schedule's last step lies just outside the range of its noise, in diffusers' own pipeline too.
warnings.filterwarnings("ignore", module="torchsde")
warnings.filterwarnings("ignore", ".*weight_norm` is deprecated")  # Only diffusers can fix this.


class StableAudioAdapter:
    def __init__(self, pipeline: Any, placement: Placement, max_batch: int) -> None:
        # The published config has this as 1024.0.
        pipeline.transformer.register_to_config(sample_size=int(pipeline.transformer.config.sample_size))
        vae, config = pipeline.vae, pipeline.transformer.config
        self._pipeline = pipeline
        self._placement = placement
        # A tokenizer that pads is not safe to share between threads.
        self._tokenizer = copy.deepcopy(pipeline.tokenizer)
        self._latent_shape = (1, config.in_channels, config.sample_size)
        self._hop_length = int(vae.hop_length)
        self._chunk_samples = self._hop_length * (CPU_CHUNK if placement.device.type == "cpu" else GPU_CHUNK)
        self._layers = decoder_layers(vae.decoder)
        vae.encoder = None  # The unused encoder is half of the VAE's memory.
        self._transformer = StableAudioDiT(pipeline.transformer)
        self._denoiser = Denoiser(self._build_step(max_batch), max_batch)
        self.max_jobs = 2 * max_batch
        rate = vae.config.sampling_rate
        seconds = min(
            config.sample_size * self._hop_length / rate, pipeline.projection_model.config.max_value
        )
        self.capabilities = SoundCapabilities(rate, vae.config.audio_channels, seconds)

    def check(self, request: SoundRequest) -> None:
        limit = self._tokenizer.model_max_length
        for field, text in (("input", request.input), ("negative_prompt", request.negative_prompt)):
            if text and (tokens := self._count_tokens(text)) > limit:
                raise invalid_field(
                    field, f"This has {tokens} tokens, and the model reads {limit}. Shorten it."
                )

    def generate(self, request: SoundRequest, seconds: float) -> Job:
        device, rate = self._placement.device, self.capabilities.sample_rate
        conditioning = yield Call(partial(self._encode_conditioning, seconds=seconds), request)

        scheduler = self._pipeline.scheduler.from_config(self._pipeline.scheduler.config)
        scheduler.set_timesteps(request.num_inference_steps or DEFAULT_STEPS, device=device)
        generator = make_generator(request.seed)
        noise = torch.randn(self._latent_shape, generator=generator, dtype=self._placement.dtype).to(device)
        latents = yield from self._denoiser.denoise(noise, conditioning, scheduler, generator)

        start, length = int(request.audio_start * rate), round(seconds * rate)
        yield from self.decode(latents, start, start + length)
        yield End(
            usage=Usage(
                input_tokens=self._count_tokens(request.input), output_tokens=-(-length // self._hop_length)
            )
        )

    def decode(self, latents: Tensor, start: int, stop: int) -> Generator[Call | Audio, Any, None]:
        """Yield the audio from sample `start` to sample `stop`, one chunk at a time."""
        for first in range(start, stop, self._chunk_samples):
            chunk = range(first, min(first + self._chunk_samples, stop))
            samples = yield Call(partial(self._decode_chunk, latents), chunk)
            yield Audio(samples=samples, sample_rate=self.capabilities.sample_rate)

    def _decode_chunk(self, latents: Tensor, chunk: range) -> Samples:
        waveform = decode_chunk(self._layers, latents, chunk.start, chunk.stop)
        return check_finite(waveform[0].squeeze(0).float().cpu().numpy())

    @torch.inference_mode()
    def _encode_conditioning(self, request: SoundRequest, seconds: float) -> Conditioning:
        guidance = DEFAULT_GUIDANCE_SCALE if request.guidance_scale is None else request.guidance_scale
        guided, device = guidance > 1, self._placement.device
        text = self._pipeline.encode_prompt(request.input, device, guided, request.negative_prompt)
        durations = self._pipeline.encode_duration(
            request.audio_start, request.audio_start + seconds, device, False, 1
        )
        context = torch.cat([text, torch.cat(durations, 1).expand(len(text), -1, -1)], 1)
        if guided and request.negative_prompt is None:
            context = torch.cat([torch.zeros_like(context), context])
        timing = torch.cat(durations, 2).expand(len(context), -1, -1)
        return Conditioning(self._transformer.condition(context, timing), guidance)

    def _build_step(self, max_batch: int) -> Callable[..., Tensor]:
        if not self._placement.graphs:
            return self._transformer.step
        conditioning = self._encode_conditioning(SoundRequest(input="Rain", guidance_scale=1), seconds=1)
        latents = conditioning.tensors[0].new_zeros(self._latent_shape)
        row = (latents, torch.zeros(1, device=latents.device), *conditioning.tensors)
        # A row has over a thousand tokens, so padding is costly. There is a bucket for each number of guided
        # requests.
        return CudaGraphRunner(self._transformer.step, row, [1, *range(2, 2 * max_batch + 1, 2)])

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer(text).input_ids)


def load(spec: ModelSpec) -> StableAudioAdapter:
    options, placement = Options.model_validate(spec.options), choose_placement(spec, gpu_dtype=torch.float16)
    pipeline = load_pipeline(fetch(spec), placement, options.variant)
    model = StableAudioAdapter(pipeline, placement, options.max_batch)
    run_inline(
        model.generate(SoundRequest(input="Rain", num_inference_steps=1, guidance_scale=1), seconds=0.01)
    )
    return model
