"""The voices on the broker's disk: what is synced, and what happens when the disk is full."""

import asyncio
import re
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import pytest

from omnibus import Client, OmnibusError
from omnibus.voice_store import VoiceStore
from omnibus_deploy.supervisor.nats_server import find_nats_server, read_version
from tests.support.bucket import info
from tests.support.processes import OMNIBUS, Site, free_port, health, in_parallel, sync_http, wait_until
from tests.support.recordings import hum, saved
from tests.support.tools import require_tool

SAMPLE = saved(hum(10, 48_000), 48_000)  # This makes two chunks.


@pytest.fixture
def disk(tmp_path):
    """A file system of 32 MB in a private mount namespace, which other processes reach through /proc."""
    (folder := tmp_path / "disk").mkdir()
    script = f"mount -t tmpfs -o size=32m tmpfs {folder} && echo mounted && read -r line"
    command = [*require_tool("unshare", in_ci=False), "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs a private mount namespace, which this user may not make")
        yield Path(f"/proc/{holder.pid}/root{folder}")


@contextmanager
def full(disk):
    with (disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while filler.write(bytes(1 << 20)):
            pass
    try:
        yield
    finally:
        (disk / "filler").unlink()


def upload(front, name):
    return sync_http.post(
        f"{front.url}/v1/audio/voices", data={"name": name, "consent": "y"}, files={"audio_sample": SAMPLE}
    )


def speak(front, **fields):
    return sync_http.post(f"{front.url}/v1/audio/speech", json={"input": "a", **fields})


def health_problem(front):
    response = sync_http.get(f"{front.url}/health")
    return "" if response.status_code == 200 else response.json()["reason"]


@asynccontextmanager
async def unbroken_stream(nats, model):
    """Keep a job under way, and check afterwards that it ends whole."""
    done = asyncio.Event()

    async def more():
        await done.wait()
        yield "And the end."

    async with Client(nats) as client, client.speak(model, "This is the start. And ", more=more()) as frames:
        await anext(frames)
        yield
        done.set()
        assert [frame async for frame in frames][-1].finish_reason == "stop"


@pytest.mark.real_weights
@pytest.mark.slow
async def test_serve_refuses_writes_to_a_full_disk_and_takes_them_again_without_a_restart(site, disk):
    stack = site.serve("speech", "--data-dir", disk)
    assert upload(stack, "kept").status_code == 200
    async with unbroken_stream(stack.nats, "piper"):
        with full(disk):
            for refused in (upload(stack, "new"), sync_http.delete(f"{stack.url}/v1/audio/voices/kept")):
                assert (refused.status_code, "disk is full" in refused.text) == (503, True)
            await asyncio.to_thread(wait_until, lambda: "disk is full" in health_problem(stack))
            assert health(stack.url, "?only=gateway") == 200
            assert speak(stack, voice="alloy").status_code == 200
            assert "kept" in sync_http.get(f"{stack.url}/v1/audio/voices").json()["voices"]
        assert upload(stack, "new").status_code == 200
        await asyncio.to_thread(wait_until, lambda: not health_problem(stack))


@pytest.mark.real_weights
@pytest.mark.slow
async def test_serve_revives_a_store_that_met_the_full_disk_once_no_stream_would_be_cut(site, disk):
    stack = site.serve("speech", "--data-dir", disk)
    assert upload(stack, "kept").status_code == 200
    async with unbroken_stream(stack.nats, "piper"):
        # This write skips the check for room, as if the disk had filled just after it.
        with full(disk), pytest.raises(OmnibusError, match=r"full disk|disk is full"):
            async with Client(stack.nats) as client:
                await VoiceStore(client.broker, "omnibus").put(info("lost"), SAMPLE)
        await asyncio.to_thread(upload, stack, "early")
        await asyncio.sleep(10)  # By now `serve` knows of a stuck store.
    await asyncio.to_thread(wait_until, lambda: upload(stack, "new").status_code == 200)
    await asyncio.to_thread(wait_until, lambda: not health_problem(stack))
    async with Client(stack.nats) as client:
        for name in ("kept", "new"):
            assert (await client.voices("get", name=name))["audio_sample"] == SAMPLE


@pytest.mark.slow
async def test_a_store_that_met_the_full_disk_harms_no_request_that_needs_no_upload(tmp_path, disk, http):
    """Nothing checks for room here, as with a broker on another machine. The store of 2.9 then hangs."""
    with Site(tmp_path, f'jetstream {{ store_dir: "{disk}" }}', jetstream=False) as site:
        front, *_ = in_parallel(
            site.gateway,
            lambda: site.worker("voices"),
            lambda: site.stand_in("tone"),
            lambda: site.stand_in("mimic"),
        )
        assert upload(front, "echo").status_code == 200
        uploaded = speak(front, model="mimic", voice="echo").content
        long_request = {"model": "tone", "input": "slow " * 100, "response_format": "pcm"}
        through_gateway = asyncio.create_task(http.post(front.speech, json=long_request))

        def ask_for_everything():
            refused = upload(front, "new")
            assert refused.status_code == 503
            assert re.search("full disk|disk is full", refused.text)
            assert speak(front, model="mimic", voice="alloy").status_code == 200
            assert speak(front, model="mimic", voice="builtin").status_code == 200
            assert speak(front, model="tone", voice="nobody").status_code == 400
            needs_upload = speak(front, model="mimic", voice="echo")
            assert needs_upload.status_code == 503 or needs_upload.content == uploaded
            wait_until(lambda: re.search("full disk|disk is full", health_problem(front)))

        async with unbroken_stream(site.nats, "tone"):
            with full(disk):
                await asyncio.to_thread(ask_for_everything)
        assert len((await through_gateway).content) == 100 * len(
            speak(front, **long_request | {"input": "a"}).content
        )

        if not (2, 10) <= read_version(find_nats_server()) <= (2, 11):  # These versions need no restart.
            site.broker.kill()
            site.broker.start()
        await asyncio.to_thread(wait_until, lambda: not health_problem(front))
        await asyncio.to_thread(wait_until, lambda: upload(front, "new").status_code == 200)
        assert speak(front, model="mimic", voice="echo").content == uploaded


def unsynced_at_each_reply(trace):
    """Replay a trace, and return what a power cut would lose of the bucket at each reply of the gateway."""
    created, unsynced, replies = set(), set(), []
    for line in trace.splitlines():
        if '"HTTP/1.1 200' in line and created:
            replies.append(set(unsynced))
        elif call := re.search(r'(\w+)\((?:\d+<([^>]*)>|AT_FDCWD\S* "([^"]*)")', line):
            name, path = call[1], Path(call[2] or call[3])
            # The broker rebuilds its other files from these.
            needed = "KV_omnibus-voices" in path.parts and path.suffix in (".blk", ".inf", ".sum")
            if name == "fsync":
                unsynced.discard(path)
            elif needed and name in ("write", "pwrite64"):
                unsynced.add(path)
            elif needed and "O_CREAT" in line and path not in created:
                created.add(path)
                unsynced.add(path.parent)
    return replies


@pytest.mark.real_weights
@pytest.mark.slow
def test_what_serve_acknowledges_is_synced(site, tmp_path):
    trace, port = tmp_path / "trace", free_port()
    strace = [*require_tool("strace"), "-f", "-y", "--seccomp-bpf", "-o", trace]
    strace += ["-e", "trace=openat,write,writev,pwrite64,sendto,fsync"]
    flags = ["--port", port, "--nats-port", free_port(), "--data-dir", tmp_path / "data"]
    stack = site.spawn([*strace, *OMNIBUS, "serve", "speech", *flags], "curl ").ready()
    (serve,) = stack.system.children()
    stack.url = f"http://127.0.0.1:{port}"
    try:
        for name in "abcdeabcde":  # This fills more than one of the broker's files.
            assert upload(stack, name).status_code == 200
        assert sync_http.delete(f"{stack.url}/v1/audio/voices/a").status_code == 200
    finally:
        serve.terminate()
        stack.popen.wait(60)
    assert unsynced_at_each_reply(trace.read_text())[-11:] == [set()] * 11
