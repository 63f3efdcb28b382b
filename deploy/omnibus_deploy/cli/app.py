"""Defines the `omnibus` command."""

import logging
import sys
from importlib import import_module, metadata
from typing import Annotated

import typer

from omnibus.errors import OmnibusError, SetupError
from omnibus_deploy import heap, logs

# Each module defines a function or a Typer group that has the command's name.
_MODULES = {
    "serve": "cli.serve",
    "gateway": "cli.gateway",
    "wyoming": "cli.wyoming",
    "worker": "cli.worker",
    "pull": "cli.pull",
    "say": "cli.say",
    "transcribe": "cli.transcribe",
    "chat": "cli.chat",
    "sound": "cli.sound",
    "image": "cli.image",
    "status": "cli.status",
    "check": "cli.check",
    "bench": "bench.command",
    "voices": "cli.voices",
}


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"omnibus {metadata.version('omnibus-serve')}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """A streaming server for speech and omni models."""


def _build_app(first_argument: str) -> typer.Typer:
    """Import only the command that was named, so that a server does not load the others' libraries."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_global_options)
    if first_argument == "--version":
        return app
    for name in [first_argument] if first_argument in _MODULES else _MODULES:
        command = getattr(import_module(f"omnibus_deploy.{_MODULES[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    return app


def main() -> None:
    logs.set_up()
    with heap.importing():
        app = _build_app("".join(sys.argv[1:2]))
    try:
        app(prog_name="omnibus")
    except (SetupError, OmnibusError) as error:
        logging.getLogger(__name__).error("omnibus: %s", error)
        sys.exit(1)
