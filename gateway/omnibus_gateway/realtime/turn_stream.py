"""Streams a session's audio to a turn detector, and to another if that one is lost."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

from omnibus import Client, OmnibusError
from omnibus.protocol.frames import Turn
from omnibus_gateway.metrics import FAILED_CALLS
from omnibus_gateway.realtime.input_buffer import InputBuffer

# A lost detector is restarted within this time, and some clients hang up at the first error.
PATIENCE_SECONDS = 15.0
_RETRY_SECONDS = 0.25
_KEPT_WITHOUT_DETECTOR_MS = 30_000


async def detect_turns(
    client: Client, buffer: InputBuffer, fields: dict[str, Any]
) -> AsyncGenerator[Turn | OmnibusError, None]:
    """Yield the events at the buffer's positions, and an error for each outage that lasts.

    A new job starts at the buffer's start, so it repeats the events of an open turn.
    """
    report_at, is_reported = 0.0, False
    while True:
        origin_ms = buffer.start_ms
        try:
            async with client.detect_turns(buffer.follow(origin_ms), buffer.sample_rate, **fields) as frames:
                async for frame in frames:
                    report_at, is_reported = float("inf"), False
                    if isinstance(frame, Turn):
                        frame.audio_ms += origin_ms
                        yield frame
        except OmnibusError as error:
            if error.code == "caller_stalled":  # The microphone is muted.
                await buffer.wait_for_audio()
                continue
            report_at = min(report_at, time.monotonic() + PATIENCE_SECONDS)
            if is_reported:
                buffer.drop_before(buffer.end_ms - _KEPT_WITHOUT_DETECTOR_MS)
            elif is_reported := time.monotonic() >= report_at:
                FAILED_CALLS.labels("detect", "turns", error.code).inc()
                yield _explain(error)
            await asyncio.sleep(_RETRY_SECONDS)


def _explain(error: OmnibusError) -> OmnibusError:
    cause = "Start one: omnibus worker turns." if error.code == "no_worker" else error.message
    message = f"No turn detector is listening. {cause} Or set turn_detection to null, and commit."
    return OmnibusError(error.code, message, "turn_detection")
