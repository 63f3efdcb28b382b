"""Defines the request schema of the `vision` stage."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, field_validator

from omnibus.protocol.requests.base import FREE_FORM, Name, NegativePrompt, PromptText, Request, Seed
from omnibus.protocol.requests.image_size import check_size, parse_size


class Lora(Request):
    """One of the LoRAs that the worker was started with."""

    name: Name | None = None
    path: Name | None = Field(
        default=None,
        validation_alias=AliasChoices("path", "local_path"),
        description="The source that the worker lists for the LoRA, as an alternative to `name`.",
    )
    scale: float = Field(default=1.0, ge=-10, le=10)


class ImageRequest(Request):
    """A request to the `vision` stage."""

    prompt: PromptText = Field(description="A description of the image.")
    negative_prompt: NegativePrompt = None
    n: int = Field(default=1, ge=1, le=10, description="The number of images.")
    size: Name = Field(default="auto", description="WIDTHxHEIGHT in pixels, or `auto` for the model's own.")
    num_inference_steps: int | None = Field(
        default=None, ge=1, le=200, description="The default is the model's own."
    )
    guidance_scale: float | None = Field(
        default=None,
        ge=0,
        le=20,
        description="How closely to follow `prompt`. The default is the model's own.",
    )
    true_cfg_scale: float | None = Field(
        default=None,
        ge=0,
        le=20,
        description="Above 1, a guidance-distilled model applies `negative_prompt`. Others ignore this.",
    )
    flow_shift: float | None = Field(
        default=None, gt=0, le=100, description="Shifts a flow model's steps towards the noisy end."
    )
    seed: Seed = None
    lora: Lora | None = None
    generator_device: Literal["cpu"] = Field(default="cpu", description="Noise is always sampled on the CPU.")
    layers: int | None = Field(default=None, description="No model makes layers, so any number is an error.")
    extra_params: Annotated[dict[str, Any], FREE_FORM] = Field(
        default={}, description="No model takes extra parameters, so any key is an error."
    )

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str) -> str:
        return check_size(size, "Give WIDTHxHEIGHT in pixels, such as 512x512, or auto.")

    @property
    def dimensions(self) -> tuple[int, int] | None:
        """Return the width and the height, or None if the model chooses them."""
        return parse_size(self.size)
