"""Implements the `turns` service, whose one operation, `detect`, follows a call's audio."""

from typing import Any

from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol.frames import End, Turn, Usage
from omnibus.protocol.requests.turns import TurnsRequest
from omnibus_services.engine.vad import VadStream, load_vad
from omnibus_services.runtime.service import Frames, NextInput, check_input_kind
from omnibus_services.runtime.workload import expect_live_input
from omnibus_services.turns.batcher import VadBatcher
from omnibus_services.turns.framer import Framer
from omnibus_services.turns.tracker import TurnTracker


class TurnService:
    stage = "turns"
    max_jobs = 256

    def __init__(self) -> None:
        self.capabilities: dict[str, Any] = {}
        self._batcher = VadBatcher()
        load_vad()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(TurnsRequest, fields)
        if not next_input:
            raise invalid_field("more", "This stage takes its audio as streamed input. Set `more` to true.")
        expect_live_input()
        return self._detect(request, next_input)

    async def _detect(self, request: TurnsRequest, next_input: NextInput) -> Frames:
        yield Turn(event="silence", audio_ms=0)
        framer, vad, tracker = Framer(request.sample_rate), VadStream(), TurnTracker(request)
        while True:
            more = await next_input()
            check_input_kind(more, "audio")
            if len(frames := framer.feed(more.audio or b"")):
                for probability in await self._batcher.score(vad, frames):
                    for event in tracker.step(probability):
                        yield event
            if more.last:
                break
        for event in tracker.finish(framer.samples_in * 1000 // request.sample_rate):
            yield event
        yield End(usage=Usage(audio_seconds=framer.samples_in / request.sample_rate))
