"""`omnibus pull` downloads a stack's models."""

from typing import Annotated

import typer

from omnibus_deploy.cli import flags
from omnibus_deploy.cli.server_common import SOURCE_HELP
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor.nats_server import find_nats_server


def pull(
    what: Annotated[
        list[str] | None, typer.Argument(help=f"{SOURCE_HELP}; or a stack's name or file.")
    ] = None,
    broker: Annotated[
        bool, flags.flag("broker/--no-broker", "Get nats-server too, which `serve` runs.")
    ] = True,
) -> None:
    """Download all that `serve` would, so that it starts offline; with no arguments, the default stack's."""
    for name, entry in Stack.from_sources(what or ["default"]).models.items():
        for family, spec in entry.resolve_workers(name).values():
            family.pull(spec)
        typer.echo(f"{name} is on disk.")
    if broker:
        typer.echo(f"nats-server is at {find_nats_server()}.")
