"""Validates a family's sampling parameters, and the `extra_params` that override them."""

from dataclasses import fields

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from omnibus.errors import SchemaT, format_list, invalid_field, quote_text
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.sampling import SamplingParams

_SAMPLER_FIELDS = {field.name for field in fields(SamplingParams)}


class SpeechSamplingParams(BaseModel, allow_inf_nan=False):
    """Validates the usual `extra_params`. A field that `SamplingParams` also has is passed on by name."""

    temperature: float = Field(ge=0, le=2)
    top_k: int = Field(ge=-1, le=2**20)
    top_p: float = Field(gt=0, le=1)

    def param_rows(self, count: int, generator: torch.Generator) -> NDArray[np.float32]:
        """Return `count` rows of parameters for `Sampler`, each with its own random number."""
        shared = {name: value for name, value in self if name in _SAMPLER_FIELDS}
        rows = np.array([SamplingParams(**shared, seed=0).as_row(0)] * count, np.float32)
        rows[:, -1] = torch.rand(count, generator=generator).numpy()
        return rows

    def ras_param_rows(
        self, count: int, generator: torch.Generator, top_k: int = 0, top_p: float = 1
    ) -> NDArray[np.float32]:
        """Return rows for both attempts of RAS. The second has temperature 1, unless the first is greedy."""
        retry = SpeechSamplingParams(temperature=1 if self.temperature else 0, top_k=top_k, top_p=top_p)
        return np.stack([self.param_rows(count, generator), retry.param_rows(count, generator)])


def apply_extra_params(defaults: SchemaT, request: SpeechRequest) -> SchemaT:
    """Return a family's default parameters, overridden by the request's `extra_params`."""
    schema, overrides = type(defaults), {k: v for k, v in request.extra_params.items() if v is not None}
    for key in overrides.keys() - schema.model_fields.keys():
        raise invalid_field(
            "extra_params", f"There is no {quote_text(key)}. The keys: {format_list(schema.model_fields)}."
        )
    try:
        return schema.model_validate(defaults.model_dump() | overrides)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid_field("extra_params", f"{first['loc'][0]}: {first['msg']}.") from None
