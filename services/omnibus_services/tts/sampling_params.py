"""Validates a family's sampling parameters, and the `extra_params` that override them."""

from collections.abc import Iterator
from dataclasses import fields
from itertools import count

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from omnibus.errors import SchemaT, format_list, invalid_field, quote_text
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.sampling import SamplingParams

_SAMPLER_FIELDS = {field.name for field in fields(SamplingParams)}
_SEED_STRIDE = 0x9E3779B9  # This is large, so that nearby seeds share no segment's noise.


class SpeechSamplingParams(BaseModel, allow_inf_nan=False):
    """Validates the usual `extra_params`. A field that `SamplingParams` also has is passed on by name."""

    temperature: float = Field(ge=0, le=2)
    top_k: int = Field(ge=-1, le=2**20)
    top_p: float = Field(gt=0, le=1)

    def as_row(self) -> NDArray[np.float32]:
        return SamplingParams(**{name: value for name, value in self if name in _SAMPLER_FIELDS}).as_row()

    def ras_rows(self, top_k: int = 0, top_p: float = 1) -> NDArray[np.float32]:
        """Return rows for both attempts of RAS. The second has temperature 1, unless the first is greedy."""
        retry = SamplingParams(temperature=1 if self.temperature else 0, top_k=top_k, top_p=top_p)
        return np.stack([self.as_row(), retry.as_row()])


def segment_seeds(request: SpeechRequest) -> Iterator[int | None]:
    """Each segment has its own seed, so its noise does not depend on the lengths of those before it."""
    for segment in count():
        yield None if request.seed is None else (request.seed + segment * _SEED_STRIDE) % 2**64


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
