"""`omnibus models` lists, loads and unloads the models of a running stack."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

import typer
from rich.table import Table

from omnibus import Client, OmnibusError
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.protocol.worker_states import WorkerState, worker_states
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import connect_to_stack
from omnibus_deploy.cli.tables import format_duration, format_memory, plain_console, problem_lines

_REPORT_SECONDS = 1
_WAITS = {"starting": "starting", "loading": "loading", "unloading": "finishing its requests"}
ModelNames = Annotated[list[str], typer.Argument(help="Models of the stack.", metavar="MODEL...")]

models = typer.Typer(help="List, load and unload the models of a running stack.", no_args_is_help=True)


@models.command("list")
def list_models(nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE) -> None:
    """List the stack's models, loaded or not."""

    async def run(client: Client) -> list[WorkerState]:
        async with connect_to_stack(client) as cards:
            return worker_states(cards)

    print_states(asyncio.run(run(Client(nats, namespace))))


@models.command()
def load(
    names: ModelNames, nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE
) -> None:
    """Load models now, and wait until they serve."""
    print_states(asyncio.run(change_models(Client(nats, namespace), "load", names)))


@models.command()
def unload(
    names: ModelNames, nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE
) -> None:
    """Give back models' memory, until their next request."""
    print_states(asyncio.run(change_models(Client(nats, namespace), "unload", names)))


async def change_models(
    client: Client, operation: Literal["load", "unload", "reload"], names: Sequence[str | None]
) -> list[WorkerState]:
    async with connect_to_stack(client):
        reporting = asyncio.create_task(_report_waits(client))
        try:
            return [state for name in names for state in await client.models(operation, name)]
        finally:
            reporting.cancel()


async def _report_waits(client: Client) -> None:
    """A load or a long request can take minutes, so say what the command is waiting for."""
    reported: set[str] = set()
    with suppress(OmnibusError):  # The operation itself reports a lost broker.
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            states = worker_states(await client.discover())
            waits = {f"{each.model} is {_WAITS[each.state]}." for each in states if each.state in _WAITS}
            for line in sorted(waits - reported):
                typer.echo(line, err=True)
            reported |= waits


def print_states(states: list[WorkerState]) -> None:
    table = Table("model", "stage", "state", "device", "memory", "idle", box=None, pad_edge=False)
    for each in states:
        idle = format_duration(each.idle) if each.state == "ready" else ""
        table.add_row(each.model, each.stage, each.state, each.device, format_memory(each), idle)
    plain_console().print(table, *problem_lines(states), sep="\n")
