"""Implements the `turns` service, whose one operation, `detect`, follows a call's audio."""

from typing import Any

from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol.frames import End, Turn, Usage
from omnibus.protocol.requests.turns import TurnsRequest
from omnibus_services.runtime.service import Frames, NextInput, check_input_kind
from omnibus_services.runtime.workload import expect_live_input
from omnibus_services.turns.batcher import VadBatcher
from omnibus_services.turns.resampler import Resampler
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
        resampler, tracker = Resampler(request.sample_rate), TurnTracker(request)
        # A stream that is catching up takes half a second at a time, so that it holds up no batch for long.
        step_bytes, is_last = request.sample_rate, False
        with self._batcher.open_stream() as vad:
            while not is_last:
                more = await next_input()
                check_input_kind(more, "audio")
                pcm, is_last = more.audio or b"", more.last
                for start in range(0, len(pcm), step_bytes):
                    if not len(frames := vad.take_frames(resampler.feed(pcm[start : start + step_bytes]))):
                        continue
                    for frame, probability in zip(
                        frames, await self._batcher.score(vad, frames), strict=True
                    ):
                        for event in tracker.step(frame, probability):
                            yield event
                        if (audio := tracker.audio_to_judge()) is not None:
                            tracker.judge(await self._smart_turn.is_finished(audio))
        for event in tracker.finish(resampler.samples_in * 1000 // request.sample_rate):
            yield event
        yield End(usage=Usage(audio_seconds=resampler.samples_in / request.sample_rate))
