"""Launches a broker, the gateway, the services and a manager of the models, for `omnibus serve`."""

import asyncio
import fcntl
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from omnibus import Client
from omnibus.errors import SetupError
from omnibus.transport.ports import listen
from omnibus_deploy.manager.manager import Manager
from omnibus_deploy.manager.plan import Planner, StackPlan
from omnibus_deploy.stack.config import TURNS, VOICES, Stack
from omnibus_deploy.stack.voice_names import check_voice_names
from omnibus_deploy.supervisor.nats_server import find_nats_server, read_version
from omnibus_deploy.supervisor.process import (
    OMNIBUS,
    Child,
    Supervisor,
    cancel_on_signals,
    child_environment,
    flag_variables,
    stop_in_order,
)
from omnibus_deploy.supervisor.ready import announce, wait_for_servers
from omnibus_deploy.supervisor.serve_config import LOOPBACK, ServeConfig
from omnibus_deploy.supervisor.stuck_store import restart_when_stuck
from omnibus_services.registry import TORCH_EXTRA

log = logging.getLogger(__name__)


def serve_stack(read_stack: Callable[[], Stack], config: ServeConfig) -> None:
    """Run the stack. The quick checks come first, before anything is downloaded or started."""
    client, stack = Client(config.broker_url, config.namespace), read_stack()
    for name, entry in stack.models.items():
        entry.resolve_workers(name)
    with ExitStack() as ports:
        ports.enter_context(listen(config.host, config.port, "--port"))
        if config.wyoming:
            ports.enter_context(listen(*config.wyoming, "--wyoming-port", "--wyoming-host"))
        if config.nats_url:
            asyncio.run(_check_broker(config.nats_url))
        else:
            listen(LOOPBACK, config.nats_port, "--nats-port (or use that broker with --nats URL)").close()
    _write_data_dir(stack, config, lock=not config.nats_url)
    planner = Planner(lambda: (stack := read_stack(), stack))
    plan = planner.plan(stack, stack)
    broker_command = None if config.nats_url else _prepare_broker(config)
    asyncio.run(_Launch(config, client, planner, plan).run(broker_command))


def choose_services(stack: Stack) -> list[str]:
    """A stack that can understand speech also gets the turn detection of live conversations."""
    stages = {stage for name, entry in stack.models.items() for stage in entry.resolve(name)[0].stages}
    if not stack.pipelines and not stages & {"transcriber", "pipeline"}:
        return [VOICES]
    if not find_spec("silero_vad"):
        log.warning("Leaving out turn detection, which needs %s", TORCH_EXTRA)
        return [VOICES]
    return [VOICES, TURNS]


def _write_data_dir(stack: Stack, config: ServeConfig, lock: bool = False) -> None:
    try:
        config.data_dir.mkdir(parents=True, exist_ok=True)
        if lock:
            _lock_data_dir(config.data_dir)
        stack.write(config.stack_file)
    except OSError as error:
        raise SetupError(
            f"Cannot write to {config.data_dir}: {error.strerror}. Choose another --data-dir."
        ) from None


async def _check_broker(url: str) -> None:
    async with Client(url):
        pass


def _prepare_broker(config: ServeConfig) -> list[str]:
    binary = find_nats_server()
    # Older servers refuse the option. The voices service syncs what it writes, whatever the version.
    sync = "sync_interval: always" if read_version(binary) >= (2, 10) else ""
    nats_conf = config.data_dir / "nats.conf"
    # The default limit is a share of the room at the start, and would outlast a full disk.
    nats_conf.write_text(f"jetstream {{\n  max_file_store: 1TB\n  {sync}\n}}\n")
    address = ["--addr", LOOPBACK, "--port", str(config.nats_port), "--log", str(config.broker_log)]
    return [
        str(binary),
        *address,
        "--config",
        str(nats_conf),
        "--jetstream",
        "--store_dir",
        str(config.data_dir),
    ]


def _lock_data_dir(data_dir: Path) -> None:
    """Two brokers on one store would corrupt it. The lock is released when this process exits."""
    try:
        fcntl.flock(os.open(data_dir / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(
            f"Another stack keeps its voices in {data_dir}. Choose another --data-dir."
        ) from None


class _Launch:
    def __init__(self, config: ServeConfig, client: Client, planner: Planner, plan: StackPlan) -> None:
        self._config, self._client, self._stack = config, client, plan.named
        environment = child_environment(client, config.log_format, config.log_level)
        self._supervisor = Supervisor(environment, config.log_format)
        self._manager = Manager(client, self._supervisor, planner, plan, self._adopt_stack)
        self._services: dict[str, Child] = {}
        self._service_names = choose_services(self._stack)

    async def run(self, broker_command: list[str] | None) -> None:
        config, supervisor = self._config, self._supervisor
        brokers = [supervisor.start("broker", broker_command, config.broker_log)] if broker_command else []
        servers = self._start_servers()
        self._start_services(self._service_names)
        children = [*brokers, *servers, *self._services.values()]
        cancel_on_signals()
        tasks = [
            asyncio.create_task(self._start_models(children)),
            *(
                asyncio.create_task(restart_when_stuck(broker, Client(config.broker_url, config.namespace)))
                for broker in brokers
            ),
        ]
        try:
            waited_for = [tasks[0], *(child.task for child in children)]
            for task in (await asyncio.wait(waited_for, return_when=asyncio.FIRST_EXCEPTION))[0]:
                task.result()
        except asyncio.CancelledError:
            log.info("Stopping once the requests under way have finished. Ctrl-C again stops at once.")
            for task in tasks:
                task.cancel()
            with suppress(asyncio.CancelledError):
                # Each of these calls those after it, so it has to stop before them.
                await stop_in_order(
                    partial(supervisor.stop, servers),
                    *self._manager.stop_steps,
                    partial(supervisor.stop, self._services.values()),
                    self._client.broker.close,
                    partial(supervisor.stop, brokers),
                )
        finally:
            for task in tasks:
                task.cancel()
            await self._client.broker.close()
            await supervisor.close()

    def _start_servers(self) -> list[Child]:
        config, policy = self._config, self._config.policy
        access = flag_variables(
            api_key=",".join(policy.keys),
            max_requests_per_key=policy.requests_per_key,
            allowed_origins=",".join(policy.origins),
            allowed_hosts=",".join(policy.hosts),
            allowed_media_domains=",".join(policy.media_domains),
            allowed_local_media_path=policy.media_folder,
        )
        stack = ["--stack", str(config.stack_file)]
        return [
            self._supervisor.start(
                name,
                [*OMNIBUS, command, *stack, "--host", address[0], "--port", str(address[1])],
                None,
                given,
            )
            for name, command, address, given in (
                ("gateway", "gateway", (config.host, config.port), access),
                ("Wyoming server", "wyoming", config.wyoming, {}),
            )
            if address
        ]

    def _start_services(self, names: list[str]) -> None:
        """A service is given no stack, in which a model may have its name."""
        for name in [name for name in names if name not in self._services]:
            has_store = name == VOICES and not self._config.nats_url
            store = ["--store-dir", str(self._config.data_dir)] if has_store else []
            self._services[name] = self._supervisor.start(
                f"{name} service", [*OMNIBUS, "worker", name, *store]
            )

    async def _start_models(self, children: list[Child]) -> None:
        log.info("Starting the gateway and loading: %s", ", ".join([*self._stack.workers, *self._services]))
        await self._client.broker.connect_when_up(quietly=not self._config.nats_url)
        await self._manager.start()
        cards = await wait_for_servers(self._config, self._client, list(self._services))
        await check_voice_names(self._stack, cards, self._client)
        for child in children:
            child.restarts = True
        announce(self._stack, self._config, self._client, cards)

    async def _adopt_stack(self, stack: Stack) -> None:
        """Bring all but the models in line with a reloaded stack."""
        await asyncio.to_thread(_write_data_dir, stack, self._config)
        self._start_services(await asyncio.to_thread(choose_services, stack))
        for name, service in list(self._services.items()):
            service.restarts = service.restarts or bool(await service.ready())
            if not service.restarts:
                await self._services.pop(name).task  # This raises why it did not start.
