"""Steady requests for speech, while a test or a benchmark changes the stack."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.support.processes import sync_http


@contextmanager
def steady_traffic(url, *bodies, pause=0.1):
    """Send each body over and over on a thread of its own. Yield the list of outcomes: "ok", or the error."""
    outcomes, stopping = [], threading.Event()

    def send(body):
        while not stopping.wait(pause):
            try:
                response = sync_http.post(f"{url}/v1/audio/speech", json=body)
                is_whole = response.status_code == 200 and len(response.content) > 1000
                outcomes.append("ok" if is_whole else f"{response.status_code} {response.text[:200]}")
            except httpx.TransportError as error:  # A stream that fails is cut.
                outcomes.append(repr(error))

    with ThreadPoolExecutor(len(bodies)) as threads:
        senders = [threads.submit(send, body) for body in bodies]
        try:
            yield outcomes
        finally:
            stopping.set()
    for sender in senders:
        sender.result()
