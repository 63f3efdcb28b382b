"""`omnibus reload` applies an edited stack file to a running stack."""

import asyncio

from omnibus import Client
from omnibus.errors import SetupError, format_list
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.models import change_models, print_states


def reload(nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE) -> None:
    """Apply an edited stack file to the running stack, and fail no request."""
    states = asyncio.run(change_models(Client(nats, namespace), "reload", [None]))
    print_states(states)
    if failed := format_list(each.model for each in states if each.state == "failed"):
        raise SetupError(f"The stack was reloaded, but runs without {failed}.")
