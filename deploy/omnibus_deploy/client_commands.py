"""The commands that call a running stack."""

import asyncio
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from omnibus import Card, Client, OmnibusError
from omnibus.audio import record
from omnibus.broker import DEFAULT_URL
from omnibus.errors import SetupError, listed, quoted
from omnibus.formats import FORMATS
from omnibus.subjects import DEFAULT_NAMESPACE, model_token
from omnibus_deploy import flags
from omnibus_deploy.books import frames_of_book, read_book

_HOW_TO_START = "Start a stack with `omnibus serve` (in a clone: ./run), or name its broker with --nats URL."
_DISCOVERY_SECONDS = 0.25


def say(
    text: Annotated[str | None, typer.Argument(help="What to say.")] = None,
    file: Annotated[
        Path | None, flags.flag("file", "A text or Markdown file of any length.", exists=True, dir_okay=False)
    ] = None,
    output: Annotated[
        Path,
        flags.flag(
            "output",
            "Its suffix sets the format, such as .wav or .mp3; - is wav on standard output.",
            "-o",
            dir_okay=False,
            allow_dash=True,
        ),
    ] = Path("speech.wav"),
    model: Annotated[
        str | None, flags.flag("model", "A speech model; by default, the first by name.")
    ] = None,
    voice: Annotated[str | None, flags.flag("voice", "One of the model's voices.")] = None,
    speed: Annotated[float | None, flags.flag("speed", "From 0.25 to 4.")] = None,
    seed: Annotated[int | None, flags.flag("seed", "The same seed gives the same audio.")] = None,
    sample_rate: Annotated[int | None, flags.flag("sample-rate", "In Hz; by default, the model's.")] = None,
    as_written: Annotated[bool, flags.flag("as-written", "Leave Markdown and numbers as they are.")] = False,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Speak a text into a file."""
    if (text is None) == (file is None):
        raise SetupError("Give either a text or --file.")
    text = read_book(file) if file else text or ""
    audio_format = _format_of(output)
    if not output.parent.is_dir():
        raise SetupError(f"Cannot write {output}: there is no folder {output.parent}.")
    fields = {
        "voice": voice,
        "speed": speed,
        "seed": seed,
        "sample_rate": sample_rate,
        "normalize": not as_written,
    }
    asyncio.run(_say(Client(nats, namespace), model, text, fields, audio_format, output))


def status(nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE) -> None:
    """List the live workers and their load."""

    async def discover() -> list[Card]:
        async with running_stack(Client(nats, namespace)) as cards:
            return cards

    table = Table(box=None)
    for title in ("model", "stage", "subject", "running", "queued", "voices"):
        table.add_column(title, overflow="fold")
    for card in asyncio.run(discover()):
        if not card.is_model and card.name != "list":
            continue  # the voices service has a card for each operation, and one row is enough
        load, voices = card.load, listed(card.voices, limit=5)
        counts = f"{load.running}/{load.max_jobs}", f"{load.queued}/{load.max_queue}"
        table.add_row(card.name if card.is_model else "-", card.stage, card.subject, *counts, voices)
    Console(markup=False, emoji=False).print(table)


async def _say(
    client: Client,
    model: str | None,
    text: str,
    fields: dict[str, Any],
    audio_format: str,
    output: Path,
) -> None:
    async with running_stack(client) as cards:
        names = [card.name for card in cards if card.stage == "tts"]
        model = model or next(iter(names), "tts")
        if model_token(model) not in map(model_token, names):
            raise SetupError(f"No speech model {quoted(model)} is running. Choose from: {listed(names)}.")
        # The file is touched only once the speech is whole, so a failure spoils nothing.
        book = frames_of_book(text, partial(client.speak, model, **fields))
        async with aclosing(book) as frames, record(frames, audio_format) as recording:
            try:
                with nullcontext(sys.stdout.buffer) if str(output) == "-" else output.open("wb") as file:
                    shutil.copyfileobj(recording.file, file)
            except OSError as error:
                raise SetupError(f"Cannot write {output}: {error.strerror}.") from None
    seconds = recording.end.usage.audio_seconds or 0
    typer.echo(f"Wrote {output}: {seconds:.1f} s at {recording.sample_rate} Hz, spoken by {model}.", err=True)


@asynccontextmanager
async def running_stack(client: Client) -> AsyncIterator[list[Card]]:
    try:
        await client.broker.connect()
    except OmnibusError as error:
        raise SetupError(f"{error.message} {_HOW_TO_START}") from None
    try:
        if not (cards := await client.discover(_DISCOVERY_SECONDS)):
            raise SetupError(f"The broker at {client.broker.address} has no workers yet. {_HOW_TO_START}")
        yield cards
    finally:
        await client.broker.close()


def _format_of(output: Path) -> str:
    name = output.suffix.lower().removeprefix(".") or "wav"
    if name not in FORMATS:
        raise SetupError(f"Cannot write {output.suffix} files. End the name in one of: {listed(FORMATS)}.")
    return name
