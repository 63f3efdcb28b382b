"""`omnibus chat` holds a conversation in text or speech."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from omnibus import Audio, Client, End, Frame, Text
from omnibus.audio import record
from omnibus.formats import FORMATS
from omnibus.protocol.kinds import CHAT
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus.transport.stream import prepend_frames
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import choose_model, connect_to_stack, output_format, write_output
from omnibus_deploy.cli.recording import read_recording


def chat(
    text: Annotated[
        str | None, typer.Argument(help="What to ask. With nothing to ask, a turn for each line.")
    ] = None,
    audio: Annotated[
        Path | None, flags.flag("audio", "Ask with this recording.", exists=True, dir_okay=False)
    ] = None,
    output: Annotated[
        Path | None,
        flags.flag("output", "Speak each answer into this file, such as answer.wav.", "-o", dir_okay=False),
    ] = None,
    model: flags.ModelName = None,
    system: Annotated[str | None, flags.flag("system", "The system's message.")] = None,
    voice: flags.VoiceFlag = None,
    max_tokens: Annotated[int | None, flags.flag("max-tokens", "The longest answer.")] = None,
    temperature: Annotated[
        float | None, flags.flag("temperature", "0 always picks the likeliest word.")
    ] = None,
    seed: flags.SeedFlag = None,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Ask a chat model, in text or with a recording. The answer is printed as it is written."""
    if output:
        output_format(output, list(FORMATS))
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    request: dict[str, Any] = {
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
    }
    request |= {"modalities": ["text", "audio"] if output else ["text"], "audio": {"voice": voice}}
    parts: list[dict[str, Any]] = [{"type": "text", "text": text}] if text else []
    parts += [{"type": "input_audio", "input_audio": {"data": read_recording(audio)}}] if audio else []
    for content in [parts] if parts else _read_lines():
        messages.append({"role": "user", "content": content})
        answer = asyncio.run(_run_turn(Client(nats, namespace), model, request, output))
        messages.append({"role": "assistant", "content": answer})


def _read_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            typer.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


async def _run_turn(client: Client, model: str | None, request: dict[str, Any], output: Path | None) -> str:
    deltas: list[str] = []

    async def print_text(frames: AsyncIterator[Frame]) -> AsyncIterator[Frame]:
        async for frame in frames:
            if isinstance(frame, Text):
                deltas.append(frame.text)
                typer.echo(frame.text, nl=False)
            elif isinstance(frame, End):
                typer.echo()
                for transcript in (frame.result or {}).get("heard", ()):
                    typer.echo(f"It heard: {transcript}", err=True)
                if frame.finish_reason == "length":
                    typer.echo("The answer was cut at its limit of tokens.", err=True)
            yield frame

    async with connect_to_stack(client) as cards:
        card = choose_model(cards, CHAT, model)
        async with client.run(card.stage, card.name, request) as frames:
            async for frame in (remaining := print_text(frames)):
                if isinstance(frame, Audio) and output:  # `record` consumes the remaining frames.
                    async with record(
                        prepend_frames(frame, remaining), output_format(output, list(FORMATS))
                    ) as recording:
                        write_output(output, recording.file)
                    typer.echo(f"Wrote {output}: {recording.seconds:.1f} s, by {card.name}.", err=True)
    return "".join(deltas)
