"""Calls one of a pipeline's stages."""

from collections.abc import AsyncIterable
from typing import Any

from omnibus import Client, OmnibusError
from omnibus.errors import quote_text
from omnibus_services.runtime.service import Frames


async def call_stage(
    client: Client,
    stage: str,
    model: str,
    fields: dict[str, Any],
    more: AsyncIterable[str | list[int]] | None = None,
) -> Frames:
    """Yield a stage's frames. An error is raised again with the names of the stage and the model."""
    try:
        async with client.run(stage, model, fields, more=more) as frames:
            async for frame in frames:
                yield frame
    except OmnibusError as error:
        message = f"{error.message} (In the {stage} stage, {quote_text(model)}.)"
        raise OmnibusError(
            error.code, message, "messages" if error.param == "file" else error.param, stage
        ) from None
