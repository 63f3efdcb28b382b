"""Implements the `turns` service, whose one operation, `detect`, follows a call's audio."""

from typing import Any

from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol.frames import End, Turn, Usage
from omnibus.protocol.requests.turns import TurnsRequest
from omnibus_services.runtime.service import Frames, NextInput, check_input_kind
from omnibus_services.runtime.workload import expect_live_input
from omnibus_services.turns.batcher import VadBatcher
from omnibus_services.turns.scorer import StreamScorer
from omnibus_services.turns.smart_turn import SmartTurn
from omnibus_services.turns.tracker import TurnTracker


class TurnService:
    stage = "turns"
    max_jobs = 256

    def __init__(self) -> None:
        self.capabilities: dict[str, Any] = {}
        self._batcher = VadBatcher()
        self._smart_turn = SmartTurn()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(TurnsRequest, fields)
        if not next_input:
            raise invalid_field("more", "This stage takes its audio as streamed input. Set `more` to true.")
        expect_live_input()
        if request.type == "semantic_vad":
            self._smart_turn.open()
        return self._detect(request, next_input)

    async def _detect(self, request: TurnsRequest, next_input: NextInput) -> Frames:
        yield Turn(event="silence", audio_ms=0)
        scorer, tracker = StreamScorer(self._batcher, request.sample_rate), TurnTracker(request)
        while True:
            check_input_kind(more := await next_input(), "audio")
            async for frame, probability in scorer.score(more.audio or b""):
                for event in tracker.step(frame, probability):
                    yield event
                if (audio := tracker.audio_to_judge()) is not None:
                    tracker.judge(await self._smart_turn.is_finished(audio))
            if more.last:
                break
        for event in tracker.finish(round(1000 * scorer.seconds)):
            yield event
        yield End(usage=Usage(audio_seconds=scorer.seconds))
