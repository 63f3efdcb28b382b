"""Sends the speech of one piece of text over /v1/audio/speech/stream."""

import asyncio
import base64
from typing import Any

from omnibus import End, OmnibusError
from omnibus_gateway.dispatch.calls import Workers
from omnibus_gateway.dispatch.speech_plan import SpeechPlan
from omnibus_gateway.responses.sockets import JsonSocket
from omnibus_gateway.responses.word_times import in_milliseconds

# A file is sent as one message, so all of it has to be in memory.
MAX_FILE_BYTES = 32 * 1024 * 1024


class SocketPiece:
    """Sends `audio.start`, the audio and `audio.done`. With word times, the audio is in `audio.chunk`s."""

    def __init__(self, socket: JsonSocket, plan: SpeechPlan, text: str, position: dict[str, int]) -> None:
        self._socket = socket
        self._plan = plan
        self._position = position
        self._is_timed = plan.request.word_timestamps
        self._start: dict[str, Any] = {**position, "sentence_text": text, "format": plan.format.name}
        if self._is_timed:
            self._start["word_timestamps"] = True
        self._sent_bytes = self._sent_chunks = self._sent_ms = self._sample_rate = 0

    async def speak(self, workers: Workers, stream_audio: bool) -> End | None:
        """Return the job's end, or None after a failure, which the client has been told of."""
        try:
            end = await (self._stream(workers) if stream_audio else self._send_file(workers))
        except OmnibusError as error:
            if not self._sent_bytes:
                await self._socket.send("audio.start", **self._start)
            elif self._is_timed:
                await self._send_chunk(b"", 0, None)
            partial = {"partial_audio": True, "action": "discard"} if self._sent_bytes else {}
            await self._socket.send_error(error, **partial)
            await self._send_done(error=True)
            return None
        await self._send_done(error=False, finish_reason=end.finish_reason)
        return end

    async def _stream(self, workers: Workers) -> End:
        async with workers.stream_audio(self._plan) as encoding:
            self._sample_rate = encoding.encoder.signal.sample_rate
            async for chunk in encoding.with_header():
                await self._send_audio(chunk, encoding.seconds)
        if self._is_timed:
            await self._send_chunk(b"", 0, in_milliseconds(encoding.words))
        return encoding.end

    async def _send_file(self, workers: Workers) -> End:
        async with workers.record_audio(self._plan) as recording:
            if recording.size > MAX_FILE_BYTES:
                message = f"The audio is over {MAX_FILE_BYTES // 2**20} MiB. Set `stream_audio`."
                raise OmnibusError("too_large", message)
            self._sample_rate = recording.sample_rate
            await self._send_audio(await asyncio.to_thread(recording.file.read), recording.seconds)
            return recording.end

    async def _send_audio(self, data: bytes, end_seconds: float) -> None:
        if not self._sent_bytes:  # The sample rate is known only once there is audio.
            await self._socket.send("audio.start", **self._start, sample_rate=self._sample_rate)
        start_ms, self._sent_ms = self._sent_ms, round(1000 * end_seconds)
        await (self._send_chunk(data, start_ms, None) if self._is_timed else self._socket.send_bytes(data))
        self._sent_bytes += len(data)

    async def _send_chunk(self, data: bytes, start_ms: int, timestamps: list[dict[str, Any]] | None) -> None:
        await self._socket.send(
            "audio.chunk",
            **self._position,
            chunk_id=self._sent_chunks,
            chunk_start_ms=start_ms,
            chunk_end_ms=self._sent_ms,
            sample_rate=self._sample_rate,
            audio_b64=base64.b64encode(data).decode(),
            timestamps=timestamps,
        )
        self._sent_chunks += 1

    async def _send_done(self, **fields: Any) -> None:
        await self._socket.send("audio.done", **self._position, total_bytes=self._sent_bytes, **fields)
