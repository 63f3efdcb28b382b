"""Runs denoising as a job. Requests share each step as a batch, wherever they are in their schedules."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnibus.protocol.frames import Progress
from omnibus_services.engine.diffusion.guidance import apply_guidance
from omnibus_services.runtime.jobs import Batched, Call


@dataclass(frozen=True)
class Conditioning:
    """Holds a request's network inputs that are the same at every step.

    Each tensor has one row, or two for classifier-free guidance: the unconditional, then the conditional.
    """

    tensors: tuple[Tensor, ...]
    guidance: float

    @property
    def rows(self) -> int:
        return len(self.tensors[0])


@dataclass(frozen=True)
class _Step:
    latents: Tensor
    timestep: Tensor
    conditioning: Conditioning

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        rows = self.conditioning.rows
        return torch.cat([self.latents] * rows), self.timestep.expand(rows), *self.conditioning.tensors

    def guide(self, prediction: Tensor) -> Tensor:
        if len(prediction) == 1:
            return prediction
        unconditional, conditional = prediction.chunk(2)
        return apply_guidance(conditional, unconditional, self.conditioning.guidance)


class Denoiser:
    def __init__(self, network: Callable[..., Tensor], max_batch: int) -> None:
        """`network(latents, timesteps, *conditioning)` must treat its rows independently."""
        self._network = network
        self._predict = Batched(self._predict_batch, max_batch, stateless=True)

    def denoise(
        self, noise: Tensor, conditioning: Conditioning, scheduler: Any, generator: torch.Generator
    ) -> Generator[Call | Progress, Any, Tensor]:
        """`scheduler` is a diffusers scheduler with its timesteps set, and belongs to this request alone."""
        # Flow-matching schedulers have neither of these attributes.
        latents: Tensor = noise * getattr(scheduler, "init_noise_sigma", 1)
        scale_input = getattr(scheduler, "scale_model_input", lambda latents, _: latents)
        shapes = tuple(tensor.shape[1:] for tensor in (latents, *conditioning.tensors))
        for done, timestep in enumerate(scheduler.timesteps, 1):
            step = _Step(scale_input(latents, timestep), timestep, conditioning)
            prediction = yield Call(self._predict, step, key=shapes)
            latents = scheduler.step(prediction, timestep, latents, generator=generator).prev_sample
            yield Progress(step=done, total=len(scheduler.timesteps))
        return latents

    @torch.inference_mode()
    def _predict_batch(self, steps: list[_Step]) -> list[Tensor]:
        inputs = zip(*(step.inputs for step in steps), strict=True)
        rows = [step.conditioning.rows for step in steps]
        predictions = torch.split(self._network(*map(torch.cat, inputs)), rows)
        return [step.guide(prediction) for step, prediction in zip(steps, predictions, strict=True)]
