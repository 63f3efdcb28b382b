"""The `image-decoder` stage: any family's decoder, served."""

from collections.abc import Generator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pictures
from PIL import ImageOps

from omnibus import Client, End, Image, Usage
from omnibus.errors import format_list, invalid_field, quote_text, validate_fields
from omnibus.protocol.requests.decoders import ImageDecoderRequest
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.runtime.jobs import Job
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput, refuse_more


class ImageDecoder(Protocol):
    max_jobs: int
    codes: int  # how many kinds there are
    length: int  # how many a picture has
    sizes: Mapping[str, tuple[int, int]]  # by ratio

    def decode(
        self, request: ImageDecoderRequest, width: int, height: int
    ) -> Generator[Any, Any, NDArray[np.uint8]]:
        """For `yield from` in a job: the pixels, after some `Progress`."""


class ImageDecoderStage:
    stage = "image-decoder"

    def __init__(self, decoder: ImageDecoder, client: Client) -> None:
        self.capabilities: dict[str, Any] = {
            "codes": decoder.codes,
            "length": decoder.length,
            "sizes": decoder.sizes,
        }
        self.max_jobs = decoder.max_jobs
        self._decoder = decoder
        self._scheduler = Scheduler()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request, decoder = validate_fields(ImageDecoderRequest, fields), self._decoder
        if len(request.codes) != decoder.length:
            raise invalid_field("codes", f"A picture has {decoder.length}, not {len(request.codes)}.")
        if max(request.codes) >= decoder.codes:
            raise invalid_field("codes", f"This model's are 0 to {decoder.codes - 1}.")
        if request.ratio not in decoder.sizes:
            raise invalid_field(
                "ratio", f"This model has {format_list(decoder.sizes)}, not {quote_text(request.ratio)}."
            )
        return self._scheduler.run(
            guard_device(self._picture(request), "Try again when the worker is less busy.")
        )

    def _picture(self, request: ImageDecoderRequest) -> Job:
        """It is made at the size that the model was trained on, and then fitted to the caller's."""
        pixels = yield from self._decoder.decode(request, *self._decoder.sizes[request.ratio])
        if request.sides:
            pixels = np.asarray(
                ImageOps.fit(Pictures.fromarray(pixels), request.sides, Pictures.Resampling.LANCZOS)
            )
        yield Image(index=0, pixels=pixels)
        yield End(usage=Usage(input_tokens=len(request.codes)))


serving = ImageDecoderStage  # what the registry asks of a stage
