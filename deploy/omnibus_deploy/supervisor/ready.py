"""Waits for the servers and services of `omnibus serve`, and then tells the user what to try."""

import asyncio
import json
import logging
import shlex
from contextlib import closing

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list
from omnibus.protocol.worker_states import worker_states
from omnibus_deploy.logs import LogFormat
from omnibus_deploy.stack.config import TURNS, Stack
from omnibus_deploy.supervisor.serve_config import LOOPBACK, ServeConfig

# Each stage has an example request: its route, its body, and a file name for its result.
_EXAMPLES = {
    "audio-diffusion": ("/v1/audio/generate", {"input": "A dog barking", "audio_length": 5}, "dog.wav"),
    "vision": ("/v1/images/generations", {"prompt": "A red bus", "response_format": "file"}, "bus.png"),
    "thinker": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}, "-"),
    "tts": ("/v1/audio/speech", {"input": "Hello from Omnibus."}, "hello.wav"),
}


log = logging.getLogger(__name__)


async def wait_for_servers(config: ServeConfig, client: Client, services: list[str]) -> list[Card]:
    """Return the cards, once the services have theirs and the servers answer."""
    while not (cards := await _cards_if_ready(config, client, services)):  # noqa: ASYNC110 (Other processes set no event.)
        await asyncio.sleep(0.05)
    return cards


def announce(stack: Stack, config: ServeConfig, client: Client, cards: list[Card]) -> None:
    failed = format_list(each.model for each in worker_states(cards) if each.problem)
    warning = (
        f"Warning: the stack runs without {failed}. `omnibus models list` says why. "
        "Once that is mended, run `omnibus reload`."
    )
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
        if failed:
            log.warning("%s", warning)
        return log.info("Omnibus is ready at %s", url)
    can_talk = any(card.stage == TURNS for card in cards) and "pipeline" in stages
    playground = "the playground, where Talk holds a live conversation" if can_talk else "the playground"
    print(
        *[f"\n{warning}"] * bool(failed),
        f"\nOmnibus is ready at {url}. Open that in a browser for {playground} "
        f"(API docs at {url}/docs, NATS at {client.broker.address}). Or try:\n",
        *examples or [f"{curl} {url}/v1/audio/voices"],
        "",
        sep="\n",
        flush=True,
    )


async def _cards_if_ready(config: ServeConfig, client: Client, services: list[str]) -> list[Card]:
    try:
        cards = await client.discover()
        if {*services} - {card.stage for card in cards}:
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
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
