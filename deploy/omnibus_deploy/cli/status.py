"""`omnibus status` shows the live workers."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from typing import Annotated

from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import connect_to_stack

_COLUMNS = ("model", "stage", "running", "queued", "served", "failed", "first audio", "up", "worker")


def status(
    watch: Annotated[
        bool | None,
        flags.flag("watch/--once", "Keep the table current until Ctrl-C; on a terminal, the default."),
    ] = None,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Show the live workers and their load."""
    console = Console(markup=False, emoji=False)
    watching = console.is_terminal if watch is None else watch
    console.width = console.width if console.is_terminal else 1000  # A script needs unwrapped names.
    with suppress(KeyboardInterrupt):
        asyncio.run(_show(Client(nats, namespace), console, watching))


async def _show(client: Client, console: Console, watching: bool) -> None:
    async with connect_to_stack(client) as cards:
        if not watching:
            return console.print(_build_table(cards, console.width))
        with Live(_build_table(cards, console.width), console=console, auto_refresh=False) as live:
            while True:
                await asyncio.sleep(0.5)
                try:
                    content: RenderableType = _build_table(await client.discover(0.5), console.width)
                except OmnibusError as error:
                    content = error.message
                live.update(content, refresh=True)
                if not console.is_terminal:
                    console.print(content)


def _build_table(cards: list[Card], width: int) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in (*_COLUMNS, *(("subject", "voices") if width >= 160 else ())):
        table.add_column(title, overflow="fold")
    for card in cards:
        if card.stage == "voices" and card.name != "list":
            continue  # The voices service has a card for each operation, and one row is enough.
        records = (
            [card.record] if card.is_model else [each.record for each in cards if each.worker == card.worker]
        )
        load, first_audio = card.load, card.record.first_audio
        cells = (
            card.name if card.is_model else "-",
            card.stage,
            f"{load.running}/{load.max_jobs}",
            f"{load.queued}/{load.max_queue}",
            str(sum(record.requests for record in records)),
            str(sum(record.failures for record in records)),
            "" if first_audio is None else f"{first_audio * 1000:,.0f} ms",
            str(timedelta(seconds=max(int(time.time()) - card.started, 0))),
            card.worker,
            card.subject,
            format_list(card.voices, limit=5),
        )
        table.add_row(*cells[: len(table.columns)])
    return table
