"""The `omnibus` command."""

import logging
import sys

import typer

from omnibus.errors import OmnibusError, SetupError
from omnibus_deploy import voice_commands
from omnibus_deploy.chat_commands import chat, transcribe
from omnibus_deploy.check_command import check
from omnibus_deploy.client_commands import say, status
from omnibus_deploy.diffusion_commands import image, sound
from omnibus_deploy.server_commands import gateway, serve, worker

app = typer.Typer(
    help="A streaming server for speech and omni models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, gateway, worker, say, transcribe, chat, sound, image, status, check):
    app.command()(command)
app.add_typer(voice_commands.app, name="voices")


def main() -> None:
    logging.basicConfig(format="%(message)s")
    for package in ("omnibus", "omnibus_gateway", "omnibus_services", "omnibus_deploy"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app(prog_name="omnibus")
    except (SetupError, OmnibusError) as error:
        sys.exit(f"omnibus: {error}")
