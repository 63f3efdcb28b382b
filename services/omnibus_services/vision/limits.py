"""Defines the image sizes, counts and steps that a pipeline supports, read from its configuration."""

import math
from dataclasses import dataclass
from typing import Any, Self

from omnibus.errors import invalid_field
from omnibus.protocol.requests.image import ImageRequest

MAX_SIDE = 7680
MAX_STEPS = 200
# A request's images form one batch, which may hold as many pixels as this many images of the largest size.
MAX_FULL_SIZE_IMAGES = 4


@dataclass(frozen=True)
class Limits:
    size: tuple[int, int]  # This is the model's default width and height.
    side_multiple: int
    max_pixels: int
    max_side: int
    min_steps: int
    max_steps: int

    @classmethod
    def from_pipeline(cls, pipeline: Any, size: tuple[int, int], max_pixels: int) -> Self:
        def config_value(part: str, key: str, default: int) -> int:
            value = getattr(getattr(pipeline, part, None), "config", {}).get(key)
            return value if isinstance(value, int) else default

        # A side must be a whole number of latent patches. Pipelines that pack patches themselves
        # configure that in their image processor, and the oldest pipelines require a multiple of 8.
        patch = getattr(pipeline, "vae_scale_factor", 1) * config_value("transformer", "patch_size", 1)
        multiple = math.lcm(8, patch, config_value("image_processor", "vae_scale_factor", 1))
        max_steps = min(MAX_STEPS, config_value("scheduler", "original_inference_steps", MAX_STEPS))
        # A schedule that is stretched to end at a set point divides by zero with one step.
        min_steps = 2 if pipeline.scheduler.config.get("shift_terminal") else 1
        max_side = MAX_SIDE
        # The model has a square table of position embeddings.
        if config_value("transformer", "pos_embed_max_size", 0):
            max_side = min(max_side, patch * math.isqrt(pipeline.transformer.pos_embed.pos_embed.shape[1]))
        return cls(size, multiple, max(max_pixels, math.prod(size)), max_side, min_steps, max_steps)

    def check(self, request: ImageRequest) -> None:
        width, height = request.dimensions or self.size
        if width * height > self.max_pixels or max(width, height) > self.max_side:
            square = self._round_side(min(math.isqrt(self.max_pixels), self.max_side))
            raise invalid_field(
                "size",
                f"This model makes at most {self.max_pixels:,} pixels, as in {square}x{square}, "
                f"and at most {self.max_side} a side.",
            )
        if request.dimensions and (width % self.side_multiple or height % self.side_multiple):
            nearest = f"{self._round_side(width)}x{self._round_side(height)}"
            raise invalid_field(
                "size", f"This model's sides are multiples of {self.side_multiple}. Try {nearest}."
            )
        if request.n > (max_images := MAX_FULL_SIZE_IMAGES * self.max_pixels // (width * height)):
            raise invalid_field("n", f"At {width}x{height}, a request may have at most {max_images} images.")
        if not self.min_steps <= (request.num_inference_steps or self.min_steps) <= self.max_steps:
            problem = f"This model takes at least {self.min_steps} and at most {self.max_steps} steps."
            raise invalid_field("num_inference_steps", problem)

    def _round_side(self, side: int) -> int:
        return max(side - side % self.side_multiple, self.side_multiple)
