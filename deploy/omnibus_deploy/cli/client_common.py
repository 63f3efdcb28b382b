"""What the commands that call a running stack share: reaching it, choosing a model, writing a file."""

import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import IO

from omnibus import Card, Client, OmnibusError
from omnibus.errors import SetupError, format_list, quote_text
from omnibus.protocol.kinds import Kind
from omnibus.protocol.subjects import model_token

_HOW_TO_START = "Start a stack with `omnibus serve` (in a clone: ./run), or name its broker with --nats URL."
_DISCOVERY_SECONDS = 0.25


@asynccontextmanager
async def running_stack(client: Client) -> AsyncIterator[list[Card]]:
    try:
        await client.broker.connect()
    except OmnibusError as error:
        raise SetupError(f"{error.message} {_HOW_TO_START}") from None
    try:
        # On a busy machine, every worker may miss the first round.
        if not (cards := await client.discover(_DISCOVERY_SECONDS) or await client.discover(2)):
            raise SetupError(f"The broker at {client.broker.address} has no workers yet. {_HOW_TO_START}")
        yield cards
    finally:
        await client.broker.close()


def chosen_model(cards: list[Card], kind: Kind, model: str | None) -> Card:
    """The model asked for, or else the first of its kind by name."""
    if not (fitting := kind.among(cards)):
        raise SetupError(kind.none_running)
    for card in fitting:
        if not model or model_token(model) == model_token(card.name):
            return card
    names = format_list(card.name for card in fitting)
    raise SetupError(f"No {kind.name} model {quote_text(model or '')} is running. Choose from: {names}.")


def format_for(output: Path, formats: list[str]) -> str:
    """The format that the suffix names, or without one the first. Asked before any work is done."""
    name = output.suffix.lower().removeprefix(".") or formats[0]
    if name not in formats:
        raise SetupError(
            f"Cannot write {output.suffix} files. End the name in one of: {format_list(formats)}."
        )
    if not output.parent.is_dir():
        raise SetupError(f"Cannot write {output}: there is no folder {output.parent}.")
    return name


def write(output: Path, content: IO[bytes]) -> None:
    """Called only once the content is whole, so that a failed request spoils no file."""
    try:
        with nullcontext(sys.stdout.buffer) if str(output) == "-" else output.open("wb") as file:
            shutil.copyfileobj(content, file)
    except OSError as error:
        raise SetupError(f"Cannot write {output}: {error.strerror}.") from None
