"""Serves POST /v1/audio/speech/batch: several texts in one call, each of which may fail alone."""

import asyncio
import json
import secrets
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from litestar import post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import Field

from omnibus import OmnibusError
from omnibus.audio import EncodedAudio
from omnibus.errors import validate_fields
from omnibus.protocol.requests.speech import SECOND_RECORDINGS
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher, SpeechParams
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.log_fields import note_error
from omnibus_gateway.responses.audio import json_prefix, usage_fields, write_json_with_audio
from omnibus_gateway.responses.reply import Reply, reply_with
from omnibus_gateway.responses.word_times import in_milliseconds
from omnibus_gateway.routes.speech import MAX_BODY_BYTES

MAX_ITEMS = 32
# This is enough to keep a worker busy, and leaves admission slots free for streaming callers.
_MAX_CONCURRENT_ITEMS = 8
_RESULTS_RESPONSE = ResponseSpec(
    dict[str, Any], description="A result for each item", generate_examples=False
)


class BatchBody(SpeechParams):
    """The fields beside `items` are their defaults."""

    input: str = Field(default="", description="Each item has its own.")
    items: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_ITEMS)


@dataclass(frozen=True)
class _ItemAudio:
    recording: EncodedAudio
    media_type: str
    is_timed: bool


@post(
    "/v1/audio/speech/batch",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Speak several texts",
    responses={200: _RESULTS_RESPONSE, **ERROR_RESPONSES},
)
async def create_speech_batch(data: BatchBody, dispatcher: SpeechDispatcher) -> ASGIApp:
    default_plan = await dispatcher.plan(data)  # A bad default fails the call, not every item.
    # The default recordings are loaded only once, but each item under way holds its own copy of them.
    recordings = {field: getattr(default_plan.request, field) for field in ("ref_audio", *SECOND_RECORDINGS)}
    defaults = data.model_dump(exclude={"input", "items", "references", *recordings})
    copies = max(1, MAX_BODY_BYTES // sum(len(file or b" ") for file in recordings.values()))
    semaphore = asyncio.Semaphore(min(_MAX_CONCURRENT_ITEMS, copies))

    async def synthesize(item: dict[str, Any], files: AsyncExitStack) -> _ItemAudio | OmnibusError:
        overrides = {
            "voice" if key == "speaker" else key: value for key, value in item.items() if value is not None
        }
        try:
            async with semaphore:
                params = validate_fields(SpeechParams, defaults | overrides)
                plan = await dispatcher.plan(params, default_reference=recordings["ref_audio"])
                if plan.request.ref_audio is recordings["ref_audio"]:
                    plan.request.ref_text = plan.request.ref_text or default_plan.request.ref_text
                for field in SECOND_RECORDINGS:
                    setattr(plan.request, field, getattr(plan.request, field) or recordings[field])
                recording = await files.enter_async_context(dispatcher.record_audio(plan))
                return _ItemAudio(recording, plan.format.media_type, params.word_timestamps)
        except OmnibusError as error:
            # The original's traceback would keep the item's request in memory.
            return OmnibusError(error.code, error.message, error.param)

    async def respond(reply: Reply) -> None:
        async with AsyncExitStack() as files:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(synthesize(item, files)) for item in data.items]
            await _send_results([task.result() for task in tasks], reply)

    return reply_with(respond)


async def _send_results(results: list[_ItemAudio | OmnibusError], reply: Reply) -> None:
    """Write the JSON incrementally, since the audio may be too large to hold in memory."""
    errors = [result for result in results if isinstance(result, OmnibusError)]
    if len(errors) == len(results) and errors[0].code in (
        "model_not_found",
        "no_worker",
        "broker_unavailable",
    ):
        raise errors[0]
    if errors:
        note_error(errors[0])
    counts = {"total": len(results), "succeeded": len(results) - len(errors), "failed": len(errors)}
    await reply.start({"Content-Type": "application/json"})
    await reply.write(
        json_prefix({"id": f"speech-batch-{secrets.token_hex(12)}", **counts}, "results") + b"["
    )
    for index, result in enumerate(results):
        if index:
            await reply.write(b",")
        if isinstance(result, OmnibusError):
            await reply.write(
                json.dumps({"index": index, "status": "error", "error": result.message}).encode()
            )
            continue
        end = result.recording.end
        fields = {"index": index, "status": "success", "media_type": result.media_type}
        fields |= {"finish_reason": end.finish_reason, "usage": usage_fields(end.usage)}
        if result.is_timed:
            fields["timestamps"] = in_milliseconds(result.recording.words)
        await write_json_with_audio(reply, fields, "audio_data", result.recording)
    await reply.write(b"]}")
