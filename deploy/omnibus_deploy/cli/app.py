"""Defines the `omnibus` command."""

import logging
import sys
from importlib import import_module, metadata
from typing import Annotated

import typer

from omnibus.errors import OmnibusError, SetupError
from omnibus_deploy import heap, logs
from omnibus_deploy.cli.help_text import SectionedCommand

# Each module defines a function or a Typer group that has the command's name.
# Its `EPILOG`, if it has one, ends the command's help.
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
    "models": "cli.models",
    "reload": "cli.reload",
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
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_global_options)
    if first_argument == "--version":
        return app
    for name in [first_argument] if first_argument in _MODULES else _MODULES:
        module = import_module(f"omnibus_deploy.{_MODULES[name]}")
        if isinstance(command := getattr(module, name), typer.Typer):
            app.add_typer(command, name=name, short_help=command.info.help)
            for each in command.registered_commands:
                each.short_help = _summary(each.callback)
        else:
            epilog = getattr(module, "EPILOG", None)
            app.command(cls=SectionedCommand, short_help=_summary(command), epilog=epilog)(command)
    return app


def _summary(command: object) -> str:
    """Return the docstring's whole first line, which a list of commands would otherwise cut off."""
    return (command.__doc__ or "").partition("\n")[0]


def main() -> None:
    logs.set_up()
    with heap.importing():
        app = _build_app("".join(sys.argv[1:2]))
    try:
        app(prog_name="omnibus")
    except (SetupError, OmnibusError) as error:
        logging.getLogger(__name__).error("omnibus: %s", error)
        sys.exit(1)
