"""The `omnibus` command."""

import gc
import logging
import sys
from importlib import import_module

import typer

from omnibus.errors import OmnibusError, SetupError
from omnibus_deploy import logs

# Each command is a function, or a group, of its own name in its module.
_MODULES = {
    "serve": "cli.serve",
    "gateway": "cli.gateway",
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


def _app(asked_for: str) -> typer.Typer:
    """With only the command that is asked for, so that a server carries none of the others' libraries."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="A streaming server for speech and omni models.")(lambda: None)
    for name in [asked_for] if asked_for in _MODULES else _MODULES:
        command = getattr(import_module(f"omnibus_deploy.{_MODULES[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    return app


def main() -> None:
    logs.set_up()
    app = _app("".join(sys.argv[1:2]))
    gc.freeze()
    gc.enable()
    try:
        app(prog_name="omnibus")
    except (SetupError, OmnibusError) as error:
        logging.getLogger(__name__).error("omnibus: %s", error)
        sys.exit(1)
