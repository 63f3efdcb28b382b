"""Generates load on any OpenAI-compatible speech server, and measures each request."""

import asyncio
import base64
import json
import random
import re
import struct
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx2
import numpy as np
from numpy.typing import NDArray

from omnibus.playback import Playback

_WAV_HEADER = re.compile(rb"RIFF.{4}WAVE.*?fmt .{4}(.{16}).*?data.{4}", re.DOTALL)
_WAV_FLOAT = 3  # This is a WAV header's format tag for floating-point samples.


@dataclass(frozen=True)
class Target:
    url: str
    headers: dict[str, str]
    fields: dict[str, Any]
    sample_rate: int  # Raw PCM is assumed to have this rate, unless the server names one.
    timeout: float


@dataclass(frozen=True)
class RequestResult:
    started: float  # seconds into the run
    seconds: float
    first_audio: float | None
    audio_seconds: float
    gaps: int
    error: str | None


@dataclass(frozen=True)
class _PcmFormat:
    sample_rate: int
    channels: int
    sample_bytes: int = 2
    is_float: bool = False

    def decode(self, data: bytes) -> NDArray[Any]:
        """Return whole frames as `[channels, n]`. The top 16 bits of a wider integer tell its level."""
        samples: NDArray[Any]
        if self.is_float:
            samples = np.frombuffer(data, f"<f{self.sample_bytes}")
        elif self.sample_bytes == 1:
            samples = np.frombuffer(data, np.uint8) / 128 - 1
        else:
            samples = np.frombuffer(data, np.uint8).reshape(-1, self.sample_bytes)[:, -2:].view("<i2")
        return samples.reshape(-1, self.channels).T


class _RequestFailedError(Exception):
    pass


async def run(
    target: Target,
    texts: Sequence[str],
    concurrency: int,
    rate: float | None,
    seed: int,
    on_result: Callable[[], None],
) -> list[RequestResult]:
    """Run an open loop of Poisson arrivals at `rate`, or else a closed loop of `concurrency` clients."""
    # Each request opens its own connection, as a new client would.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    results, pending, start = list[RequestResult](), iter(texts), time.perf_counter()
    async with (
        httpx2.AsyncClient(headers=target.headers, limits=limits, timeout=target.timeout) as http,
        asyncio.TaskGroup() as group,
    ):

        async def send_request(text: str) -> None:
            results.append(await _measure_request(http, target, text, start))
            on_result()

        async def run_closed_loop() -> None:
            for text in pending:
                await send_request(text)

        if rate is None:
            for _ in range(concurrency):
                group.create_task(run_closed_loop())
        else:
            rng, due = random.Random(seed), start
            for text in pending:
                await asyncio.sleep(due - time.perf_counter())
                group.create_task(send_request(text))
                due += rng.expovariate(rate)
    return sorted(results, key=lambda result: result.started)


async def _measure_request(
    http: httpx2.AsyncClient, target: Target, text: str, start: float
) -> RequestResult:
    playback, error = Playback(time.perf_counter()), None
    try:
        async with http.stream("POST", target.url, json=target.fields | {"input": text}) as response:
            async for samples, sample_rate in _audio_chunks(response, target.sample_rate):
                playback.add_audio(samples, sample_rate, time.perf_counter())
        if playback.first_audio is None:
            error = "only silence" if playback.seconds else "no audio"
    except _RequestFailedError as failure:
        error = str(failure)
    except (
        httpx2.HTTPError,
        httpx2.InvalidURL,
        ValueError,
        LookupError,
        TypeError,
        ZeroDivisionError,
    ) as failure:
        error = f"{type(failure).__name__}: {failure}"[:200].rstrip(": ")
    seconds = time.perf_counter() - playback.requested_at
    return RequestResult(
        playback.requested_at - start, seconds, playback.first_audio, playback.seconds, playback.gaps, error
    )


async def _audio_chunks(
    response: httpx2.Response, sample_rate: int
) -> AsyncIterator[tuple[NDArray[Any], int]]:
    """Yield the samples and their rate for each chunk of PCM or WAV, sent raw or as server-sent events."""
    if response.status_code != 200:
        await response.aread()
        raise _RequestFailedError(f"{response.status_code}: {' '.join(response.text.split())[:200]}")
    media_type = response.headers.get("content-type", "").partition(";")[0].lower()
    if not re.fullmatch(
        r"text/event-stream|application/octet-stream|audio/(x-)?(pcm|wav|wave|l16|raw)|", media_type
    ):
        raise _RequestFailedError(f"{media_type} came, where pcm or wav is needed")
    headers, data = response.headers, b""
    pcm = _PcmFormat(int(headers.get("x-sample-rate", sample_rate)), int(headers.get("x-channels", 1)))
    async for chunk in (
        _audio_deltas(response) if media_type == "text/event-stream" else response.aiter_bytes()
    ):
        if (data := data + chunk).startswith(b"RIFF"):  # A WAV header does not count as audio.
            if not (header := _WAV_HEADER.match(data, 0, 4096)):
                continue
            tag, channels, rate, _, _, bits = struct.unpack("<HHIIHH", header[1])
            pcm, data = _PcmFormat(rate, channels, bits // 8, tag == _WAV_FLOAT), data[header.end() :]
        if end := len(data) - len(data) % (pcm.channels * pcm.sample_bytes):  # A chunk may end mid-sample.
            yield pcm.decode(data[:end]), pcm.sample_rate
            data = data[end:]


async def _audio_deltas(response: httpx2.Response) -> AsyncIterator[bytes]:
    async for event in httpx2.EventSource(response):
        match json.loads(event.data) if event.data != "[DONE]" else None:
            case {"type": "speech.audio.done"}:
                return
            case {"type": "speech.audio.delta", "audio": str(audio)}:
                yield base64.b64decode(audio)
            case {"error": error}:
                raise _RequestFailedError(f"error event: {json.dumps(error)[:200]}")
    raise _RequestFailedError("the events ended without speech.audio.done")
