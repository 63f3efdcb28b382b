"""Helpers for the commands that call a running stack: connect, choose a model, and write a file."""

import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import IO

from omnibus import Card, Client, OmnibusError
from omnibus.errors import SetupError, format_list, quote_text
from omnibus.protocol.cards import LISTING_SECONDS
from omnibus.protocol.kinds import Kind
from omnibus.protocol.subjects import model_token

_HOW_TO_START = "Start a stack with `omnibus serve` (in a clone: ./run), or name its broker with --nats URL."


@asynccontextmanager
async def connect_to_stack(client: Client) -> AsyncIterator[list[Card]]:
    try:
        await client.broker.connect()
    except OmnibusError as error:
        raise SetupError(f"{error.message} {_HOW_TO_START}") from None
    try:
        # On a busy machine, every worker may miss the first round.
        if not (cards := await client.discover(LISTING_SECONDS) or await client.discover(2)):
            raise SetupError(f"The broker at {client.broker.address} has no workers yet. {_HOW_TO_START}")
        yield cards
    finally:
        await client.broker.close()


def choose_model(cards: list[Card], kind: Kind, model: str | None) -> Card:
    """Return the requested model, or else the stack's default one."""
    if not (matching := kind.filter_cards(cards)) or not (model := model or kind.default_model(cards)):
        raise SetupError(kind.no_worker_message)
    for card in matching:
        if model_token(model) == model_token(card.name):
            return card
    names = format_list(card.name for card in matching)
    raise SetupError(f"No {kind.name} model {quote_text(model)} is running. Choose from: {names}.")


def output_format(output: Path, formats: list[str]) -> str:
    """Return the format that the suffix names, by default the first. Call this before doing any work."""
    name = output.suffix.lower().removeprefix(".") or formats[0]
    if name not in formats:
        raise SetupError(
            f"Cannot write {output.suffix} files. End the name in one of: {format_list(formats)}."
        )
    if not output.parent.is_dir():
        raise SetupError(f"Cannot write {output}: there is no folder {output.parent}.")
    return name


def write_output(output: Path, content: IO[bytes]) -> None:
    """Call this only once the content is complete, so that a failed request spoils no file."""
    try:
        with nullcontext(sys.stdout.buffer) if str(output) == "-" else output.open("wb") as file:
            shutil.copyfileobj(content, file)
    except OSError as error:
        raise SetupError(f"Cannot write {output}: {error.strerror}.") from None
