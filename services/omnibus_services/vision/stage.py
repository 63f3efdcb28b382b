"""The `vision` stage, served."""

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
    max_jobs = (
        2  # a pipeline runs one request at a time; the other is the one whose pictures are on their way
    )

    def __init__(self, painter: ImageAdapter, client: Client) -> None:
        self.capabilities = painter.capabilities
        self._painter = painter
        self._scheduler = Scheduler()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(ImageRequest, fields)
        self._painter.check(request)
        return self._scheduler.run(guard_device(self._painter.paint(request), "Lower `size` or `n`."))


serving = VisionStage  # what the registry asks of a stage
