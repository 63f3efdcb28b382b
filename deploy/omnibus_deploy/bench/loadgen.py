"""Load on any OpenAI-compatible speech server, and what each request's listener got."""

import asyncio
import base64
import json
import random
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx2

from omnibus.playback import Playback

_WAV_HEADER = re.compile(rb"RIFF.{4}WAVE.*?fmt .{12}(.{4}).*?data.{4}", re.DOTALL)


@dataclass(frozen=True)
class Target:
    url: str
    headers: dict[str, str]
    fields: dict[str, Any]
    sample_rate: int  # of bare samples, unless the server tells
    timeout: float


@dataclass(frozen=True)
class Result:
    started: float  # seconds into the run
    seconds: float
    first_audio: float | None
    audio_seconds: float
    gaps: int
    error: str | None


class _FailedError(Exception):
    pass


async def run(
    target: Target,
    texts: Sequence[str],
    concurrency: int,
    rate: float | None,
    seed: int,
    on_result: Callable[[], None],
) -> list[Result]:
    """With a `rate`, requests arrive at random whatever the server does. Else each listener asks in turn."""
    # A new listener, a new connection.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    results, waiting, start = list[Result](), iter(texts), time.perf_counter()
    async with (
        httpx2.AsyncClient(headers=target.headers, limits=limits, timeout=target.timeout) as http,
        asyncio.TaskGroup() as group,
    ):

        async def ask(text: str) -> None:
            results.append(await _listen(http, target, text, start))
            on_result()

        async def keep_asking() -> None:
            for text in waiting:
                await ask(text)

        if rate is None:
            for _ in range(concurrency):
                group.create_task(keep_asking())
        else:
            chance, due = random.Random(seed), start
            for text in waiting:
                await asyncio.sleep(due - time.perf_counter())
                group.create_task(ask(text))
                due += chance.expovariate(rate)
    return sorted(results, key=lambda result: result.started)


async def _listen(http: httpx2.AsyncClient, target: Target, text: str, start: float) -> Result:
    heard, error = Playback(time.perf_counter()), None
    try:
        async with http.stream("POST", target.url, json=target.fields | {"input": text}) as response:
            async for seconds in _audio(response, target.sample_rate):
                heard.hear(seconds, time.perf_counter())
        if not heard.seconds:
            error = "no audio"
    except _FailedError as failure:
        error = str(failure)
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as failure:
        error = f"{type(failure).__name__}: {failure}"[:200].rstrip(": ")
    seconds = time.perf_counter() - heard.asked_at
    return Result(heard.asked_at - start, seconds, heard.first_audio, heard.seconds, heard.gaps, error)


async def _audio(response: httpx2.Response, sample_rate: int) -> AsyncIterator[float]:
    """The seconds in each piece of pcm or wav, whether it comes bare or in events."""
    if response.status_code != 200:
        await response.aread()
        raise _FailedError(f"{response.status_code}: {' '.join(response.text.split())[:200]}")
    kind = response.headers.get("content-type", "").partition(";")[0].lower()
    if not re.fullmatch(
        r"text/event-stream|application/octet-stream|audio/(x-)?(pcm|wav|wave|l16|raw)|", kind
    ):
        raise _FailedError(f"{kind} came, where pcm or wav is needed")
    headers, opening = response.headers, b""
    byte_rate = 2 * int(headers.get("x-sample-rate", sample_rate)) * int(headers.get("x-channels", 1))
    async for piece in _deltas(response) if kind == "text/event-stream" else response.aiter_bytes():
        if (opening + piece).startswith(b"RIFF"):  # a header is no audio
            if not (header := _WAV_HEADER.match(opening := opening + piece, 0, 4096)):
                continue
            byte_rate, piece, opening = int.from_bytes(header[1], "little"), opening[header.end() :], b""
        if piece:
            yield len(piece) / max(byte_rate, 1)


async def _deltas(response: httpx2.Response) -> AsyncIterator[bytes]:
    async for event in httpx2.EventSource(response):
        match json.loads(event.data) if event.data != "[DONE]" else None:
            case {"type": "speech.audio.done"}:
                return
            case {"type": "speech.audio.delta", "audio": str(audio)}:
                yield base64.b64decode(audio)
            case {"error": error}:
                raise _FailedError(f"error event: {json.dumps(error)[:200]}")
    raise _FailedError("the events ended without speech.audio.done")
