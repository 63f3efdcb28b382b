"""What the scripts of the real clients share. Each is run so, and imports nothing of Omnibus:

    PYTHON with_CLIENT.py FUNCTION URL KEY FOLDER

The caller says FOLDER's said-*.pcm. What it heard goes to heard-*.pcm, and the rest to result.json.
"""

import asyncio
import json
import logging
import sys
import urllib.request
from pathlib import Path

from caller import Caller

FUNCTION, URL, KEY, FOLDER = *sys.argv[1:4], Path(sys.argv[4])
SOCKET_URL = f"{URL.replace('http', 'ws')}/v1/realtime"
LONG = "This answer goes on and on about bicycles, and nobody wants to hear the end of it. " * 150
SHORT = "The train leaves at seven in the morning."

errors = []
caller = Caller([path.read_bytes() for path in sorted(FOLDER.glob("said-*.pcm"))])


def _refuse_other_hosts(event, arguments):
    """A library must send no trace and download nothing."""
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        errors.append(f"tried to reach {host}")
        raise PermissionError(host)


class _ErrorLog(logging.Handler):
    def emit(self, record):
        errors.append(self.format(record))


sys.addaudithook(_refuse_other_hosts)
logging.basicConfig(handlers=[logging.StreamHandler(), _ErrorLog(logging.ERROR)])


def _running():
    request = urllib.request.Request(f"{URL}/v1/workers", headers={"Authorization": f"Bearer {KEY}"})
    cards = json.load(urllib.request.urlopen(request))["data"]
    return sum(card["load"]["running"] for card in cards if card["stage"] == "tts")


async def running_around(interrupt):
    """Count the speech worker's jobs before an interruption, and a second after it."""
    before = await asyncio.to_thread(_running)
    await interrupt()
    await asyncio.sleep(1)
    return [before, await asyncio.to_thread(_running)]


def run(*functions):
    (function,) = (function for function in functions if function.__name__ == FUNCTION)
    try:
        result = asyncio.run(function())
    finally:
        print(*errors, sep="\n", file=sys.stderr)
    for number, audio in enumerate(caller.heard):
        (FOLDER / f"heard-{number}.pcm").write_bytes(audio)
    (FOLDER / "result.json").write_text(json.dumps(result | {"errors": errors}))
