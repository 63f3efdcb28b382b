"""`omnibus say` speaks a text into a file."""

import asyncio
import io
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from omnibus import Client, SpeechRequest
from omnibus.audio import record
from omnibus.errors import SetupError, validate_fields
from omnibus.formats import FORMATS
from omnibus.protocol.kinds import SPEECH
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.subtitles import SUBTITLE_FORMATS, format_subtitles
from omnibus.transport.broker import DEFAULT_URL
from omnibus.voice_continuity import VoiceContinuity
from omnibus.voice_routing import in_stack_order, model_for_voice, named_voice
from omnibus.voice_store import VoiceStore
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import choose_model, connect_to_stack, output_format, write_output
from omnibus_deploy.cli.long_text import speak_long_text, split_passages
from omnibus_deploy.cli.text_file import decode_text_file, read_text_file


def say(
    text: Annotated[str | None, typer.Argument(help="What to say.")] = None,
    file: Annotated[
        Path | None,
        flags.flag("file", "A text, Markdown, HTML, EPUB or SSML file.", exists=True, dir_okay=False),
    ] = None,
    encoding: Annotated[
        str | None, flags.flag("encoding", "The file's, such as cp1250; by default, it is detected.")
    ] = None,
    output: flags.AudioFile = Path("speech.wav"),
    subtitles: Annotated[
        Path | None, flags.flag("subtitles", "Also write this .srt or .vtt file.", dir_okay=False)
    ] = None,
    model: flags.ModelName = None,
    voice: Annotated[
        str | None, flags.flag("voice", "A voice. Without --model, it chooses the model.")
    ] = None,
    instructions: Annotated[
        str | None, flags.flag("instructions", "How to speak, or what voice to design.")
    ] = None,
    speed: flags.SpeedFlag = None,
    volume: Annotated[float | None, flags.flag("volume", "A factor on the amplitude.", min=0, max=10)] = None,
    seed: flags.SeedFlag = None,
    sample_rate: flags.SampleRateFlag = None,
    as_written: Annotated[bool, flags.flag("as-written", "Leave Markdown and numbers as they are.")] = False,
    voice_tags: Annotated[bool, flags.flag("voice-tags", "Follow the marks of voices and rates.")] = False,
    ssml: Annotated[bool, flags.flag("ssml", "The text is SSML, as an .ssml file always is.")] = False,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Speak a text into a file."""
    if (text is None) == (file is None):
        raise SetupError("Give either a text or --file.")
    audio_format = output_format(output, list(FORMATS))
    if subtitles and not subtitles.suffix:
        raise SetupError("End the name of --subtitles in .srt or .vtt.")
    if subtitles:
        output_format(subtitles, list(SUBTITLE_FORMATS))
    if file:
        ssml |= file.suffix.lower() == ".ssml"
        text = (decode_text_file if ssml else read_text_file)(file, encoding)
    passages = list(split_passages(text or "", ssml))
    fields = {
        "voice": voice,
        "instructions": instructions,
        "speed": speed,
        "seed": seed,
        "sample_rate": sample_rate,
        "normalize": not as_written,
        "volume_multiplier": volume,
        "word_timestamps": subtitles is not None,
        "allow_voice_tags": voice_tags or ssml,  # The passages have marks in place of SSML.
    }
    asyncio.run(_say(Client(nats, namespace), model, passages, fields, audio_format, output, subtitles))


async def _say(
    client: Client,
    model: str | None,
    passages: list[str],
    fields: dict[str, Any],
    audio_format: str,
    output: Path,
    subtitles: Path | None,
) -> None:
    voice = named_voice(validate_fields(SpeechRequest, fields | {"input": passages[0]}))
    async with connect_to_stack(client) as cards:
        if not model and voice and (default := SPEECH.default_model(cards)):
            store = VoiceStore(client.broker, client.namespace)
            model = await model_for_voice(voice, default, in_stack_order(cards), store)
        model = choose_model(cards, SPEECH, model).name
        speech = speak_long_text(passages, partial(VoiceContinuity().speak, client, model, **fields))
        async with aclosing(speech) as frames, record(frames, audio_format) as recording:
            write_output(output, recording.file)
    if subtitles:
        cues = format_subtitles(recording.words, output_format(subtitles, list(SUBTITLE_FORMATS)))
        write_output(subtitles, io.BytesIO(cues.encode()))
    seconds = recording.end.usage.audio_seconds or 0
    typer.echo(f"Wrote {output}: {seconds:.1f} s at {recording.sample_rate} Hz, spoken by {model}.", err=True)
    if recording.end.finish_reason == "length":
        raise SetupError("The model ran on, and was cut, in some part of it. Listen, or try another --seed.")
