"""`omnibus say` speaks a text into a file."""

import asyncio
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from omnibus import Client
from omnibus.audio import record
from omnibus.errors import SetupError
from omnibus.formats import FORMATS
from omnibus.protocol.kinds import SPEECH
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus.voice_continuity import VoiceContinuity
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import choose_model, connect_to_stack, output_format, write_output
from omnibus_deploy.cli.long_text import speak_long_text
from omnibus_deploy.cli.text_file import read_text_file


def say(
    text: Annotated[str | None, typer.Argument(help="What to say.")] = None,
    file: Annotated[
        Path | None, flags.flag("file", "A text or Markdown file of any length.", exists=True, dir_okay=False)
    ] = None,
    output: flags.AudioFile = Path("speech.wav"),
    model: flags.ModelName = None,
    voice: flags.VoiceFlag = None,
    instructions: Annotated[
        str | None, flags.flag("instructions", "How to speak, or what voice to design.")
    ] = None,
    speed: flags.SpeedFlag = None,
    seed: flags.SeedFlag = None,
    sample_rate: flags.SampleRateFlag = None,
    as_written: Annotated[bool, flags.flag("as-written", "Leave Markdown and numbers as they are.")] = False,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Speak a text into a file."""
    if (text is None) == (file is None):
        raise SetupError("Give either a text or --file.")
    text = read_text_file(file) if file else text or ""
    audio_format = output_format(output, list(FORMATS))
    fields = {
        "voice": voice,
        "instructions": instructions,
        "speed": speed,
        "seed": seed,
        "sample_rate": sample_rate,
        "normalize": not as_written,
    }
    asyncio.run(_say(Client(nats, namespace), model, text, fields, audio_format, output))


async def _say(
    client: Client,
    model: str | None,
    text: str,
    fields: dict[str, Any],
    audio_format: str,
    output: Path,
) -> None:
    async with connect_to_stack(client) as cards:
        model = choose_model(cards, SPEECH, model).name
        speech = speak_long_text(text, partial(VoiceContinuity().speak, client, model, **fields))
        async with aclosing(speech) as frames, record(frames, audio_format) as recording:
            write_output(output, recording.file)
    seconds = recording.end.usage.audio_seconds or 0
    typer.echo(f"Wrote {output}: {seconds:.1f} s at {recording.sample_rate} Hz, spoken by {model}.", err=True)
    if recording.end.finish_reason == "length":
        raise SetupError("The model ran on, and was cut, in some part of it. Listen, or try another --seed.")
