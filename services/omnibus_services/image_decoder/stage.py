"""The `image-decoder` stage serves any family's image decoder."""

from collections.abc import Generator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PILImage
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
    codebook_size: int  # This is the number of distinct codes.
    codes_per_image: int  # An image has this many codes.
    sizes: Mapping[str, tuple[int, int]]  # Each aspect ratio has a width and a height.

    def decode(
        self, request: ImageDecoderRequest, width: int, height: int
    ) -> Generator[Any, Any, NDArray[np.uint8]]:
        """Yield `Progress` frames, and return the pixels. Use it with `yield from` in a job."""


class ImageDecoderStage:
    stage = "image-decoder"

    def __init__(self, decoder: ImageDecoder, client: Client) -> None:
        self.capabilities: dict[str, Any] = {
            "codes": decoder.codebook_size,
            "length": decoder.codes_per_image,
            "sizes": decoder.sizes,
        }
        self.max_jobs = decoder.max_jobs
        self._decoder = decoder
        self._scheduler = Scheduler()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request, decoder = validate_fields(ImageDecoderRequest, fields), self._decoder
        if len(request.codes) != decoder.codes_per_image:
            raise invalid_field("codes", f"An image has {decoder.codes_per_image}, not {len(request.codes)}.")
        if max(request.codes) >= decoder.codebook_size:
            raise invalid_field("codes", f"This model's are 0 to {decoder.codebook_size - 1}.")
        if request.ratio not in decoder.sizes:
            raise invalid_field(
                "ratio", f"This model has {format_list(decoder.sizes)}, not {quote_text(request.ratio)}."
            )
        return self._scheduler.run(guard_device(self._decode(request)))

    def _decode(self, request: ImageDecoderRequest) -> Job:
        """Decode at the size that the model was trained on, then resize to the requested size."""
        pixels = yield from self._decoder.decode(request, *self._decoder.sizes[request.ratio])
        if request.dimensions:
            pixels = np.asarray(
                ImageOps.fit(PILImage.fromarray(pixels), request.dimensions, PILImage.Resampling.LANCZOS)
            )
        yield Image(index=0, pixels=pixels)
        yield End(usage=Usage(input_tokens=len(request.codes)))


create_service = ImageDecoderStage  # The registry looks for this name in every stage.
