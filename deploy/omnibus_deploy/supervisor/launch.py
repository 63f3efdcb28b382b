"""`omnibus serve`: a broker, the gateway and the workers, as supervised processes."""

import asyncio
import fcntl
import json
import logging
import os
import shlex
import signal
import sys
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from omnibus import Card, Client, OmnibusError
from omnibus.errors import SetupError
from omnibus.protocol.cards import missing
from omnibus.protocol.wire import DRAIN_SECONDS
from omnibus.transport.ports import listen
from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_deploy.stack.config import VOICES, Stack, worker_label
from omnibus_deploy.supervisor.gpus import gpu_memories, share_out
from omnibus_deploy.supervisor.nats_server import find_nats_server, version_of
from omnibus_deploy.supervisor.process import Child, Supervisor
from omnibus_gateway.policy import Policy
from omnibus_services.registry import Family
from omnibus_services.spec import ModelSpec

_LOOPBACK = "127.0.0.1"
_STOP_SECONDS = DRAIN_SECONDS + 5
# A first request for each stage: its route, its body, and a name for its result.
_EXAMPLES = {
    "audio-diffusion": ("/v1/audio/generate", {"input": "A dog barking", "audio_length": 5}, "dog.wav"),
    "vision": ("/v1/images/generations", {"prompt": "A red bus", "response_format": "file"}, "bus.png"),
    "thinker": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}, "-"),
    "tts": ("/v1/audio/speech", {"input": "Hello from Omnibus."}, "hello.wav"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeConfig:
    """Where a stack runs."""

    host: str
    port: int
    nats_port: int
    nats_url: str | None  # someone else's broker
    namespace: str
    data_dir: Path
    policy: Policy
    log_format: LogFormat
    log_level: LogLevel

    @property
    def broker_url(self) -> str:
        return self.nats_url or f"nats://{_LOOPBACK}:{self.nats_port}"

    @property
    def broker_log(self) -> Path:
        return self.data_dir / "nats.log"

    @property
    def reachable_host(self) -> str:
        return {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(self.host, self.host)


def serve(stack: Stack, site: ServeConfig) -> None:
    """All that can fail quickly is tried before anything is downloaded or started."""
    client = Client(site.broker_url, site.namespace)
    stack.check_names()
    models = {
        label: worker
        for name, entry in stack.models.items()
        for label, worker in entry.each_worker(name).items()
    }
    with listen(site.host, site.port, "--port"):
        if site.nats_url:
            asyncio.run(_try_broker(site.nats_url))
        else:
            listen(_LOOPBACK, site.nats_port, "--nats-port (or use that broker with --nats URL)").close()
    stack_file = site.data_dir / f"stack-{site.port}.toml"
    try:
        site.data_dir.mkdir(parents=True, exist_ok=True)
        if not site.nats_url:
            _claim(site.data_dir)
        stack.write(stack_file)
    except OSError as error:
        raise SetupError(
            f"Cannot write to {site.data_dir}: {error.strerror}. Choose another --data-dir."
        ) from None
    for family, spec in models.values():
        family.fetch(spec)
    broker_command = None if site.nats_url else _broker_command(site)
    asyncio.run(_supervise(stack, site, client, broker_command, _commands(stack, models, stack_file, site)))


async def _try_broker(url: str) -> None:
    async with Client(url):
        pass


def _broker_command(site: ServeConfig) -> list[str]:
    binary = find_nats_server()
    # Older servers refuse the option, and sync every two minutes.
    sync = "sync_interval: always" if version_of(binary) >= (2, 10) else ""
    config = site.data_dir / "nats.conf"
    config.write_text(f"jetstream {{ {sync} }}\n")
    address = ["--addr", _LOOPBACK, "--port", str(site.nats_port), "--log", str(site.broker_log)]
    return [str(binary), *address, "--config", str(config), "--jetstream", "--store_dir", str(site.data_dir)]


def _claim(data_dir: Path) -> None:
    """Two brokers on one store would corrupt it. The lock goes when this process does."""
    try:
        fcntl.flock(os.open(data_dir / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(
            f"Another stack keeps its voices in {data_dir}. Choose another --data-dir."
        ) from None


def _commands(
    stack: Stack, models: dict[str, tuple[Family, ModelSpec]], stack_file: Path, site: ServeConfig
) -> dict[str, list[str]]:
    omnibus, stack_flag = [sys.executable, "-P", "-m", "omnibus_deploy"], ["--stack", str(stack_file)]
    commands = {"gateway": [*omnibus, "gateway", *stack_flag, "--host", site.host, "--port", str(site.port)]}
    commands["voices service"] = [*omnibus, "worker", VOICES]
    on_gpus = {
        label: spec.device
        for label, (family, spec) in models.items()
        if family.torch and spec.stage != "pipeline"
    }
    shared_out = share_out(on_gpus, gpu_memories()) if None in on_gpus.values() else {}
    for label, (_, spec) in models.items():
        device = spec.device or shared_out.get(label)
        commands[label] = [
            *omnibus,
            "worker",
            spec.name,
            *stack_flag,
            *(["--device", device] if device else []),
            *(["--stage", spec.stage] if spec.stage else []),
        ]
    for name, entry in stack.pipelines.items():
        for replica in range(entry.replicas):
            commands[worker_label(name, replica, entry.replicas)] = [*omnibus, "worker", name, *stack_flag]
    return commands


async def _supervise(
    stack: Stack,
    site: ServeConfig,
    client: Client,
    broker_command: list[str] | None,
    commands: dict[str, list[str]],
) -> None:
    # Our own settings are in the stack file by now. The URL may hold a password, so it is no argument.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OMNIBUS_")}
    environment |= _variables(
        nats=site.broker_url, namespace=site.namespace, log_format=site.log_format, log_level=site.log_level
    )
    supervisor = Supervisor(environment, site.log_format)
    brokers = [supervisor.start("broker", broker_command, site.broker_log)] if broker_command else []
    access = _variables(
        api_key=",".join(site.policy.keys),
        max_requests_per_key=site.policy.requests_per_key,
        allowed_origins=",".join(site.policy.origins),
        allowed_media_domains=",".join(site.policy.media_domains),
        allowed_local_media_path=site.policy.media_folder,
    )
    servers = [
        supervisor.start(name, command, variables=access if name == "gateway" else {})
        for name, command in commands.items()
    ]
    children = [*brokers, *servers]

    this = asyncio.current_task()
    assert this
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, this.cancel)
    announcing = asyncio.create_task(_announce_when_ready(stack, site, client, children))
    try:
        done, _ = await asyncio.wait(
            [announcing, *(c.task for c in children)], return_when=asyncio.FIRST_EXCEPTION
        )
        for task in done:
            task.result()
    except asyncio.CancelledError:
        log.info("Stopping once the requests under way have finished. Ctrl-C again stops at once.")
        announcing.cancel()
        with suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(_STOP_SECONDS):
                await supervisor.stop(servers)
                await supervisor.stop(brokers)
    finally:
        announcing.cancel()
        for child in children:
            child.terminate()
        supervisor.kill_all()
        await asyncio.gather(*(child.task for child in children), return_exceptions=True)


def _variables(**flags: object) -> dict[str, str]:
    return {f"OMNIBUS_{name.upper()}": str(value) for name, value in flags.items() if value}


async def _announce_when_ready(
    stack: Stack, site: ServeConfig, client: Client, children: list[Child]
) -> None:
    log.info("Starting the gateway and loading: %s", ", ".join([*stack.workers, VOICES]))
    while not (cards := await _cards_if_ready(stack, site, client)):  # noqa: ASYNC110 (other processes set no event)
        await asyncio.sleep(0.1)
    for child in children:
        child.restarts = True
    host = f"[{site.reachable_host}]" if ":" in site.reachable_host else site.reachable_host
    url, stages = f"http://{host}:{site.port}", {card.stage for card in cards if card.name in stack.workers}
    curl = "curl" + " -H 'Authorization: Bearer KEY'" * bool(site.policy.keys)
    as_json = "-H 'Content-Type: application/json'"
    examples = [
        f"{curl} {url}{route} {as_json} -d {shlex.quote(json.dumps(body))} -o {file}"
        for stage, (route, body, file) in _EXAMPLES.items()
        if stage in stages
    ]
    if site.log_format is LogFormat.json:
        return log.info("Omnibus is ready at %s", url)
    print(
        f"\nOmnibus is ready at {url}. Open that in a browser for the playground "
        f"(API docs at {url}/docs, NATS at {client.broker.address}). Or try:\n",
        *examples or [f"{curl} {url}/v1/audio/voices"],
        "",
        sep="\n",
        flush=True,
    )


async def _cards_if_ready(stack: Stack, site: ServeConfig, client: Client) -> list[Card]:
    try:
        async with client:
            cards = await client.discover()
        workers = Counter((card.name, card.stage) for card in cards)
        too_few = any(
            name in stack.workers and count < stack.workers[name].replicas
            for (name, _), count in workers.items()
        )
        if too_few or missing(stack.workers, cards) or all(card.is_model for card in cards):
            return []
        reader, writer = await asyncio.open_connection(site.reachable_host, site.port)
        with closing(writer):
            key = next(iter(site.policy.keys), "")
            writer.write(f"GET /v1/workers HTTP/1.0\r\nAuthorization: Bearer {key}\r\n\r\n".encode())
            return cards if b" 200 " in await reader.readline() else []
    except (OmnibusError, OSError):
        return []
