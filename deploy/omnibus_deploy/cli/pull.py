"""`omnibus pull` downloads a stack's models."""

from typing import Annotated

import typer

from omnibus.errors import SetupError
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.server_common import SOURCE_HELP, list_sources
from omnibus_deploy.stack.config import TURNS, Stack
from omnibus_deploy.supervisor.launch import choose_services
from omnibus_deploy.supervisor.nats_server import find_nats_server
from omnibus_services.turns.files import fetch_smart_turn

EPILOG = list_sources()


def pull(
    what: Annotated[
        list[str] | None, typer.Argument(help=f"{SOURCE_HELP}; or a stack's name or file.")
    ] = None,
    broker: Annotated[
        bool, flags.flag("broker/--no-broker", "Get nats-server too, which `serve` runs.")
    ] = True,
) -> None:
    """Download all that `serve` would, so that it starts offline; with no arguments, the default stack's."""
    stack = Stack.from_sources(what or ["default"])
    for name, entry in stack.models.items():
        for family, spec in entry.resolve_workers(name).values():
            family.pull(spec)
        typer.echo(f"{name} is on disk.")
    if TURNS in choose_services(stack):
        try:
            typer.echo(f"Smart Turn is at {fetch_smart_turn()}.")
        except SetupError as error:  # A stack starts without it.
            typer.echo(f"Warning: semantic_vad will end a turn after a fixed silence. {error}", err=True)
    if broker:
        typer.echo(f"nats-server is at {find_nats_server()}.")
