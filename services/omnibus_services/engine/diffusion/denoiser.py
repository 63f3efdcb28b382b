"""Denoising as a job: each step is a call, which requests share wherever in their schedules they are."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnibus.protocol.frames import Progress
from omnibus_services.runtime.jobs import Batched, Call


@dataclass(frozen=True)
class Conditioning:
    """All of a request's input to the network that is the same at every step.

    Each tensor has one row; or two, for guidance: what to steer away from, then what to steer towards.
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

    def guided(self, prediction: Tensor) -> Tensor:
        if len(prediction) == 1:
            return prediction
        away, towards = prediction.chunk(2)
        return away + self.conditioning.guidance * (towards - away)


class Denoiser:
    def __init__(self, network: Callable[..., Tensor], max_batch: int) -> None:
        """`network(latents, timesteps, *conditioning)` treats each row by itself."""
        self._network = network
        self._predict = Batched(self._predictions, max_batch, stateless=True)

    def denoise(
        self, noise: Tensor, conditioning: Conditioning, scheduler: Any, generator: torch.Generator
    ) -> Generator[Call | Progress, Any, Tensor]:
        """`scheduler` is one of diffusers', with its timesteps set. It and `generator` are the request's."""
        # A flow's scheduler scales nothing.
        latents: Tensor = noise * getattr(scheduler, "init_noise_sigma", 1)
        scaled = getattr(scheduler, "scale_model_input", lambda latents, _: latents)
        shapes = tuple(tensor.shape[1:] for tensor in (latents, *conditioning.tensors))
        for done, timestep in enumerate(scheduler.timesteps, 1):
            step = _Step(scaled(latents, timestep), timestep, conditioning)
            prediction = yield Call(self._predict, step, key=shapes)
            latents = scheduler.step(prediction, timestep, latents, generator=generator).prev_sample
            yield Progress(step=done, total=len(scheduler.timesteps))
        return latents

    @torch.inference_mode()
    def _predictions(self, steps: list[_Step]) -> list[Tensor]:
        inputs = zip(*(step.inputs for step in steps), strict=True)
        rows = [step.conditioning.rows for step in steps]
        predictions = torch.split(self._network(*map(torch.cat, inputs)), rows)
        return [step.guided(prediction) for step, prediction in zip(steps, predictions, strict=True)]
