"""Launches a broker, the gateway and the workers as supervised processes, for `omnibus serve`."""

import asyncio
import fcntl
import json
import logging
import os
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from omnibus import Card, Client, OmnibusError
from omnibus.errors import SetupError
from omnibus.protocol.cards import missing_workers
from omnibus.protocol.wire import DRAIN_SECONDS
from omnibus.transport.ports import listen
from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_deploy.stack.config import TURNS, VOICES, Stack, worker_label
from omnibus_deploy.supervisor.gpus import place_workers
from omnibus_deploy.supervisor.nats_server import find_nats_server, read_version
from omnibus_deploy.supervisor.process import Child, Supervisor
from omnibus_deploy.supervisor.stuck_store import restart_when_stuck
from omnibus_gateway.policy import Policy
from omnibus_services.registry import TORCH_EXTRA, Family
from omnibus_services.spec import ModelSpec

_LOOPBACK = "127.0.0.1"
_STOP_SECONDS = DRAIN_SECONDS + 5
# Each stage has an example request: its route, its body, and a file name for its result.
_EXAMPLES = {
    "audio-diffusion": ("/v1/audio/generate", {"input": "A dog barking", "audio_length": 5}, "dog.wav"),
    "vision": ("/v1/images/generations", {"prompt": "A red bus", "response_format": "file"}, "bus.png"),
    "thinker": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}, "-"),
    "tts": ("/v1/audio/speech", {"input": "Hello from Omnibus."}, "hello.wav"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeConfig:
    host: str
    port: int
    nats_port: int
    nats_url: str | None  # If this is set, use that broker and start none.
    namespace: str
    data_dir: Path
    policy: Policy
    log_format: LogFormat
    log_level: LogLevel
    wyoming: tuple[str, int] | None = None  # This is the host and the port, if that server is wanted.

    @property
    def broker_url(self) -> str:
        return self.nats_url or f"nats://{_LOOPBACK}:{self.nats_port}"

    @property
    def broker_log(self) -> Path:
        return self.data_dir / "nats.log"


def serve_stack(stack: Stack, config: ServeConfig) -> None:
    """Run the stack. The quick checks come first, before anything is downloaded or started."""
    client = Client(config.broker_url, config.namespace)
    stack.check_names()
    models = {
        label: worker
        for name, entry in stack.models.items()
        for label, worker in entry.resolve_workers(name).items()
    }
    with ExitStack() as ports:
        ports.enter_context(listen(config.host, config.port, "--port"))
        if config.wyoming:
            ports.enter_context(listen(*config.wyoming, "--wyoming-port", "--wyoming-host"))
        if config.nats_url:
            asyncio.run(_check_broker(config.nats_url))
        else:
            listen(_LOOPBACK, config.nats_port, "--nats-port (or use that broker with --nats URL)").close()
    stack_file = config.data_dir / f"stack-{config.port}.toml"
    try:
        config.data_dir.mkdir(parents=True, exist_ok=True)
        if not config.nats_url:
            _lock_data_dir(config.data_dir)
        stack.write(stack_file)
    except OSError as error:
        raise SetupError(
            f"Cannot write to {config.data_dir}: {error.strerror}. Choose another --data-dir."
        ) from None
    for family, spec in models.values():
        family.fetch(spec)
    broker_command = None if config.nats_url else _prepare_broker(config)
    services = choose_services(stack, models)
    commands = _build_commands(stack, models, stack_file, config, services)
    asyncio.run(_supervise(stack, config, client, broker_command, commands, services))


def choose_services(stack: Stack, models: dict[str, tuple[Family, ModelSpec]]) -> list[str]:
    """A stack that can understand speech also gets the turn detection of live conversations."""
    stages = {stage for family, _ in models.values() for stage in family.stages}
    if not stack.pipelines and not stages & {"transcriber", "pipeline"}:
        return [VOICES]
    if not find_spec("silero_vad"):
        log.warning("Leaving out turn detection, which needs %s", TORCH_EXTRA)
        return [VOICES]
    return [VOICES, TURNS]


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
    address = ["--addr", _LOOPBACK, "--port", str(config.nats_port), "--log", str(config.broker_log)]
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


def _build_commands(
    stack: Stack,
    models: dict[str, tuple[Family, ModelSpec]],
    stack_file: Path,
    config: ServeConfig,
    services: Sequence[str] = (VOICES,),
) -> list[dict[str, list[str]]]:
    """Return the named commands of each tier. A tier calls those after it, so it has to stop before them."""
    omnibus, stack_flag = [sys.executable, "-P", "-m", "omnibus_deploy"], ["--stack", str(stack_file)]
    servers = {
        name: [*omnibus, command, *stack_flag, "--host", address[0], "--port", str(address[1])]
        for name, command, address in (
            ("gateway", "gateway", (config.host, config.port)),
            ("Wyoming server", "wyoming", config.wyoming),
        )
        if address
    }
    pipelines: dict[str, list[str]] = {}
    # A service is given no stack, in which a model may have its name.
    workers = {f"{name} service": [*omnibus, "worker", name] for name in services}
    if not config.nats_url:
        workers["voices service"] += ["--store-dir", str(config.data_dir)]
    for label, spec in place_workers(models).items():
        tier = pipelines if spec.stage == "pipeline" else workers
        devices = ",".join(rank.device for rank in spec.ranks if rank.device)
        shares = [rank.gpu_share for rank in spec.ranks]
        tier[label] = [
            *omnibus,
            "worker",
            spec.name,
            *stack_flag,
            *(["--device", devices] if devices else []),
            *(word for share in shares if min(shares) < 1 for word in ("--gpu-share", str(share))),
            *(["--stage", spec.stage] if spec.stage else []),
        ]
    for name, entry in stack.pipelines.items():
        for replica in range(entry.replicas):
            pipelines[worker_label(name, replica, entry.replicas)] = [*omnibus, "worker", name, *stack_flag]
    return [servers, pipelines, workers]


async def _supervise(
    stack: Stack,
    config: ServeConfig,
    client: Client,
    broker_command: list[str] | None,
    commands: list[dict[str, list[str]]],
    services: list[str],
) -> None:
    # The stack file now holds our settings. The URL may hold a password, so it stays off the command line.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OMNIBUS_")}
    environment |= _flag_variables(
        nats=config.broker_url,
        namespace=config.namespace,
        log_format=config.log_format,
        log_level=config.log_level,
    )
    supervisor = Supervisor(environment, config.log_format)
    brokers = [supervisor.start("broker", broker_command, config.broker_log)] if broker_command else []
    access = _flag_variables(
        api_key=",".join(config.policy.keys),
        max_requests_per_key=config.policy.requests_per_key,
        allowed_origins=",".join(config.policy.origins),
        allowed_hosts=",".join(config.policy.hosts),
        allowed_media_domains=",".join(config.policy.media_domains),
        allowed_local_media_path=config.policy.media_folder,
    )
    tiers = [
        [
            supervisor.start(name, command, variables=access if name == "gateway" else {})
            for name, command in tier.items()
        ]
        for tier in commands
    ]
    children = [*brokers, *(child for tier in tiers for child in tier)]

    current_task = asyncio.current_task()
    assert current_task
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN or signum != signal.SIGHUP:  # Respect nohup.
            asyncio.get_running_loop().add_signal_handler(signum, current_task.cancel)
    announcer = asyncio.create_task(_announce_when_ready(stack, config, client, children, services))
    watchers = [
        asyncio.create_task(restart_when_stuck(broker, Client(config.broker_url, config.namespace)))
        for broker in brokers
    ]
    try:
        done, _ = await asyncio.wait(
            [announcer, *(c.task for c in children)], return_when=asyncio.FIRST_EXCEPTION
        )
        for task in done:
            task.result()
    except asyncio.CancelledError:
        log.info("Stopping once the requests under way have finished. Ctrl-C again stops at once.")
        for task in (announcer, *watchers):
            task.cancel()
        with suppress(asyncio.CancelledError):
            for tier in (*tiers, brokers):
                with suppress(TimeoutError):
                    await asyncio.wait_for(supervisor.stop(tier), _STOP_SECONDS)
    finally:
        announcer.cancel()
        for child in children:
            child.terminate()
        supervisor.kill_all()
        await asyncio.gather(*(child.task for child in children), return_exceptions=True)


def _flag_variables(**flags: object) -> dict[str, str]:
    return {f"OMNIBUS_{name.upper()}": str(value) for name, value in flags.items() if value}


async def _announce_when_ready(
    stack: Stack, config: ServeConfig, client: Client, children: list[Child], services: list[str]
) -> None:
    log.info("Starting the gateway and loading: %s", ", ".join([*stack.workers, *services]))
    while not (cards := await _cards_if_ready(stack, config, client, services)):  # noqa: ASYNC110 (Other processes set no event.)
        await asyncio.sleep(0.1)
    for child in children:
        child.restarts = True
    if config.wyoming and config.policy.keys:
        log.warning("Warning: --api-key does not guard Wyoming's port %d.", config.wyoming[1])
    host = f"[{_reachable(config.host)}]" if ":" in config.host else _reachable(config.host)
    url, stages = f"http://{host}:{config.port}", {card.stage for card in cards if card.name in stack.workers}
    curl = "curl" + " -H 'Authorization: Bearer KEY'" * bool(config.policy.keys)
    as_json = "-H 'Content-Type: application/json'"
    examples = [
        f"{curl} {url}{route} {as_json} -d {shlex.quote(json.dumps(body))} -o {file}"
        for stage, (route, body, file) in _EXAMPLES.items()
        if stage in stages
    ]
    if config.log_format is LogFormat.json:
        return log.info("Omnibus is ready at %s", url)
    can_talk = TURNS in services and "pipeline" in stages
    playground = "the playground, where Talk holds a live conversation" if can_talk else "the playground"
    print(
        f"\nOmnibus is ready at {url}. Open that in a browser for {playground} "
        f"(API docs at {url}/docs, NATS at {client.broker.address}). Or try:\n",
        *examples or [f"{curl} {url}/v1/audio/voices"],
        "",
        sep="\n",
        flush=True,
    )


async def _cards_if_ready(
    stack: Stack, config: ServeConfig, client: Client, services: list[str]
) -> list[Card]:
    try:
        async with client:
            cards = await client.discover()
        models = [card for card in cards if card.is_model]
        workers = Counter((card.name, card.stage) for card in models)
        too_few = any(
            name in stack.workers and count < stack.workers[name].replicas
            for (name, _), count in workers.items()
        )
        if too_few or missing_workers(stack.workers, models) or {*services} - {card.stage for card in cards}:
            return []
        if config.wyoming:
            _, writer = await asyncio.open_connection(_reachable(config.wyoming[0]), config.wyoming[1])
            writer.close()
        reader, writer = await asyncio.open_connection(_reachable(config.host), config.port)
        with closing(writer):
            key = next(iter(config.policy.keys), "")
            writer.write(f"GET /v1/workers HTTP/1.0\r\nAuthorization: Bearer {key}\r\n\r\n".encode())
            return cards if b" 200 " in await reader.readline() else []
    except (OmnibusError, OSError):
        return []


def _reachable(host: str) -> str:
    return {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
