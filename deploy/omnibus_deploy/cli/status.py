"""`omnibus status` shows the workers."""

import asyncio
import time
from contextlib import suppress
from typing import Annotated

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list
from omnibus.protocol.cards import MANAGER_STAGE
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.protocol.worker_states import worker_states
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import connect_to_stack
from omnibus_deploy.cli.tables import format_duration, format_memory, plain_console, problem_lines

# Each column is shown on a screen that is at least this wide.
_COLUMNS = {
    "model": 0,
    "stage": 0,
    "running": 0,
    "queued": 0,
    "served": 100,
    "failed": 0,
    "first audio": 0,
    "state": 0,
    "device": 0,
    "memory": 0,
    "up": 120,
    "worker": 140,
    "subject": 190,
    "voices": 190,
}


def status(
    watch: Annotated[
        bool | None,
        flags.flag("watch/--once", "Keep the table current until Ctrl-C; on a terminal, the default."),
    ] = None,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Show the workers, with their state, memory and load."""
    console = plain_console()
    watching = console.is_terminal if watch is None else watch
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


def _build_table(cards: list[Card], width: int) -> Group:
    titles = [title for title, least in _COLUMNS.items() if width >= least]
    table, states = (
        Table(box=None, pad_edge=False, padding=(0, 1) if width >= 100 else (0, 0, 0, 1)),
        worker_states(cards),
    )
    for title in titles:
        table.add_column(title, overflow="fold", no_wrap=title in ("stage", "state"))
    # The voices service has a card for each operation, and one row is enough.
    rows = [_describe(card, cards) for card in cards if card.stage != "voices" or card.name == "list"]
    rows += [
        {"model": each.model, "stage": each.stage, "state": each.state}
        for each in states
        if each.state in ("starting", "failed")  # These have no card.
    ]
    for row in rows:
        table.add_row(*(row.get(title, "") for title in titles))
    return Group(table, *problem_lines(states))


def _describe(card: Card, cards: list[Card]) -> dict[str, str]:
    row = {
        "model": card.name if card.is_model else "-",
        "stage": card.stage,
        "state": card.state,
        "device": card.usage.device,
        "memory": format_memory(card.usage),
        "up": format_duration(time.time() - card.started) if card.state == "ready" else "",
        "worker": card.worker,
        "subject": card.subject,
        "voices": format_list(card.voices, limit=5),
    }
    if card.stage == MANAGER_STAGE:
        return row
    records = (
        [card.record] if card.is_model else [each.record for each in cards if each.worker == card.worker]
    )
    load, first_audio = card.load, card.record.first_audio
    return row | {
        "running": f"{load.running}/{load.max_jobs}",
        "queued": f"{load.queued}/{load.max_queue}",
        "served": str(sum(record.requests for record in records)),
        "failed": str(sum(record.failures for record in records)),
        "first audio": "" if first_audio is None else f"{first_audio * 1000:,.0f} ms",
    }
