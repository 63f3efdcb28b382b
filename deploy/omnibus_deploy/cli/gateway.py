"""`omnibus gateway` runs the gateway alone."""

from functools import partial

import typer
import uvloop

from omnibus import Client
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy import heap, logs
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.server_common import policy_from_flags
from omnibus_deploy.stack.config import Stack
from omnibus_gateway.dispatch.routing import ModelRouting


def gateway(
    context: typer.Context,
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    stack: flags.StackFile = None,
    api_key: flags.ApiKeys = None,
    max_requests_per_key: flags.RequestsPerKey = None,
    allowed_origins: flags.Origins = None,
    allowed_hosts: flags.Hosts = None,
    allowed_media_domains: flags.MediaDomains = None,
    allowed_local_media_path: flags.MediaFolder = None,
    log_format: flags.Logs = logs.LogFormat.text,
    log_level: flags.Level = logs.LogLevel.info,
) -> None:
    """Run the gateway alone. A stack gives it aliases, defaults and the models to expect."""
    with heap.importing():  # This import is local, so that the other commands do not import Litestar.
        from omnibus_gateway import server

    logs.set_up(log_format, log_level, serving=True)
    read_routing = partial(load_routing, stack)
    uvloop.run(
        server.run_gateway(Client(nats, namespace), read_routing, policy_from_flags(context), host, port)
    )


def load_routing(stack: str | None) -> ModelRouting:
    config = Stack.load(stack) if stack else Stack()
    config.check_for_typos()
    return ModelRouting(tuple(config.workers), config.defaults, config.aliases.models, config.aliases.voices)
