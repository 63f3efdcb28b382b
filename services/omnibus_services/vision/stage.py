"""The `vision` stage serves a text-to-image pipeline."""

from typing import Any

from omnibus.client import Client
from omnibus.errors import validate_fields
from omnibus.protocol.requests.image import ImageRequest
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput, refuse_more
from omnibus_services.vision.adapter import ImageAdapter


class VisionStage:
    stage = "vision"
    # A pipeline runs one request at a time, while the previous request's images are being sent.
    max_jobs = 2

    def __init__(self, adapter: ImageAdapter, client: Client) -> None:
        self.capabilities = adapter.capabilities
        self._adapter = adapter
        self._scheduler = Scheduler()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(ImageRequest, fields)
        self._adapter.check(request)
        return self._scheduler.run(guard_device(self._adapter.generate(request), "Lower `size` or `n`."))


create_service = VisionStage  # The registry looks for this name in every stage.
