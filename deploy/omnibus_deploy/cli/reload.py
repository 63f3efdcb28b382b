"""`omnibus reload` applies an edited stack file to a running stack."""

import asyncio

from omnibus import Client
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.models import change_models, print_states


def reload(nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE) -> None:
    """Apply an edited stack file to the running stack, and fail no request."""
    print_states(asyncio.run(change_models(Client(nats, namespace), "reload", [None])))
