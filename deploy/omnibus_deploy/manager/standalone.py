"""Runs a manager by itself, for `omnibus worker --managed`."""

import asyncio
from contextlib import suppress
from pathlib import Path

from omnibus import Client
from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_deploy.manager.manager import Manager
from omnibus_deploy.manager.plan import Planner, StackPlan
from omnibus_deploy.supervisor.process import Supervisor, cancel_on_signals, child_environment, stop_in_order
from omnibus_services.runtime.health import heartbeat_file


async def run_manager(
    client: Client,
    planner: Planner,
    plan: StackPlan,
    health_file: Path | None,
    log_format: LogFormat,
    log_level: LogLevel,
) -> None:
    """Serve until SIGTERM or SIGINT, and then let the workers finish. A second signal ends them."""
    supervisor = Supervisor(child_environment(client, log_format, log_level), log_format)
    manager, closed = Manager(client, supervisor, planner, plan), asyncio.Event()
    client.broker.on_outage = lambda: closed.set() if client.broker.closed else None
    cancel_on_signals()
    try:
        await client.broker.connect_when_up()
        await manager.start()
        async with heartbeat_file(health_file):
            await closed.wait()
        raise client.broker.unavailable()
    except asyncio.CancelledError:
        with suppress(asyncio.CancelledError):
            await stop_in_order(*manager.stop_steps)
    finally:
        await supervisor.close()
        await client.broker.close()
