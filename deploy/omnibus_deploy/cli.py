"""The `omnibus` command."""

import logging
import sys

import typer

from omnibus.errors import OmnibusError, SetupError
from omnibus_deploy import logs, voice_commands
from omnibus_deploy.bench_command import bench
from omnibus_deploy.chat_commands import chat, transcribe
from omnibus_deploy.check_command import check
from omnibus_deploy.client_commands import say
from omnibus_deploy.diffusion_commands import image, sound
from omnibus_deploy.server_commands import gateway, pull, serve, worker
from omnibus_deploy.status_command import status

app = typer.Typer(
    help="A streaming server for speech and omni models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, gateway, worker, pull, say, transcribe, chat, sound, image, status, check, bench):
    app.command()(command)
app.add_typer(voice_commands.app, name="voices")


def main() -> None:
    logs.set_up()
    try:
        app(prog_name="omnibus")
    except (SetupError, OmnibusError) as error:
        logging.getLogger(__name__).error("omnibus: %s", error)
        sys.exit(1)
