"""`omnibus reload` applies an edited stack file to a running stack."""

import asyncio

from omnibus import Client
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.protocol.worker_states import WorkerState
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.client_common import connect_to_stack
from omnibus_deploy.cli.models import print_states


def reload(nats: flags.Nats = DEFAULT_URL, namespace: flags.Namespace = DEFAULT_NAMESPACE) -> None:
    """Apply an edited stack file to the running stack, and fail no request."""

    async def run(client: Client) -> list[WorkerState]:
        async with connect_to_stack(client):
            return await client.models("reload")

    print_states(asyncio.run(run(Client(nats, namespace))))
