"""`omnibus transcribe` writes a transcript or subtitles."""

import asyncio
import io
from pathlib import Path
from typing import Annotated

import typer

from omnibus import Client
from omnibus.errors import validate_fields
from omnibus.protocol.kinds import TRANSCRIPTION
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.subtitles import SUBTITLE_FORMATS
from omnibus.transcripts import Transcript, TranscriptionRequest, subtitle_granularities
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import choose_model, connect_to_stack, output_format, write_output
from omnibus_deploy.cli.recording import read_recording

_FORMAT_BY_SUFFIX = {"txt": "text", "srt": "srt", "vtt": "vtt", "json": "verbose_json"}


def transcribe(
    file: Annotated[Path, typer.Argument(help="A recording.", exists=True, dir_okay=False)],
    output: Annotated[Path, flags.output_flag("text", ".txt, .srt, .vtt or .json")] = Path("-"),
    model: flags.ModelName = None,
    language: Annotated[
        str | None, flags.flag("language", "A code or a name; by default, it is detected.")
    ] = None,
    prompt: Annotated[str | None, flags.flag("prompt", "Names and spellings to expect.")] = None,
    translate: Annotated[bool, flags.flag("translate", "Write it in English.")] = False,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Write down what a recording says."""
    transcript_format = _FORMAT_BY_SUFFIX[output_format(output, list(_FORMAT_BY_SUFFIX))]
    fields = {
        "file": read_recording(file, keep_times=True),
        "language": language,
        "prompt": prompt,
        "task": "translate" if translate else "transcribe",
        "timestamp_granularities": ["segment", "word"] if transcript_format == "verbose_json" else [],
    }
    request, client = validate_fields(TranscriptionRequest, fields), Client(nats, namespace)

    async def run() -> Transcript:
        async with connect_to_stack(client) as cards:
            card = choose_model(cards, TRANSCRIPTION, model)
            times = {"timestamp_granularities": subtitle_granularities(card)}
            sent = request.model_copy(update=times) if transcript_format in SUBTITLE_FORMATS else request
            async with client.run(card.stage, card.name, sent) as frames:
                return await Transcript.of(frames)

    write_output(output, io.BytesIO(asyncio.run(run()).written_as(transcript_format, request).encode()))
