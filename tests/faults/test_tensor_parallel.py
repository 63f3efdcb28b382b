"""A thinker on several ranks, through real workers: its tokens, and its ranks dying or freezing."""

import asyncio
import json
import re
import signal
from contextlib import AsyncExitStack, suppress

import psutil
import pytest
import torch

from omnibus import Client, OmnibusError, Text
from omnibus.errors import SetupError
from omnibus_services.registry import family_by_name
from omnibus_services.spec import ModelSpec, Rank
from tests.support.bare import publisher
from tests.support.checkpoints import tiny_chat
from tests.support.checkpoints.hyperclovax.thinker import thinker
from tests.support.hardware import needs_gpu
from tests.support.hyperclovax import AUDIO, IMAGE, answer, chat_fields
from tests.support.processes import health, sync_http, wait_until

# On two ranks or four, each has one KV head, and this is then 16 pages of 64 tokens.
OPTIONS = "max_batch = 16\ncache_megabytes = 0.263"
SAMPLED = {"temperature": 1.0, "top_k": 20, "frequency_penalty": 0.5, "ignore_eos": True}
IN_TURN = [
    chat_fields(IMAGE, "Hm?", max_tokens=5, temperature=0),
    chat_fields(IMAGE, "What is this?", max_tokens=5, temperature=0),
    chat_fields(AUDIO, max_tokens=5, **SAMPLED),
]
# Each is admitted with four pages, and ends in its fifth.
CROWD = [chat_fields(str(n) * 110, max_tokens=142, seed=n, **SAMPLED) for n in range(4)]
ENDLESS = chat_fields("Go on.", **SAMPLED)


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    """HyperCLOVAX's thinker, with the same tensors read as four heads and two KV heads."""
    folder = thinker(tmp_path_factory.mktemp("omni"))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def start_omni(site, folder, settings):
    (stack := site.folder / "stack.toml").write_text(f"[models.omni]\nsource = '{folder}'\n{settings}")
    return site.worker("omni", "--stack", stack, "--stage", "thinker", "--dtype", "float32")


async def tokens_of_one_process(folder, requests, device="cpu"):
    spec = ModelSpec("omni", str(folder), device, "float32", stage="thinker")
    stage = family_by_name("hyperclovax").load(spec, Client())
    return [tokens for tokens, *_ in await asyncio.gather(*(answer(stage, each) for each in requests))]


async def read(stream):
    """Return a reply's tokens and its usage."""
    frames = [frame async for frame in stream]
    tokens = [token for frame in frames if isinstance(frame, Text) for token in frame.token_ids or ()]
    return tokens, frames[-1].usage


async def ask(client, request):
    async with client.run("thinker", "omni", request) as stream:
        return await read(stream)


def have_ended(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
async def test_ranks_give_the_tokens_of_one_process_until_one_dies(site, omni, size):
    expected = await tokens_of_one_process(omni, IN_TURN + CROWD)
    assert len({token for tokens in expected for token in tokens}) > 100
    worker = start_omni(site, omni, f"device = 'cpu'\ntensor_parallel = {size}\n{OPTIONS}")
    followers = worker.system.children()
    assert len(followers) == size - 1
    assert "1,024 tokens, for up to 16 sequences" in worker.output
    listening = [link for each in (worker.system, *followers) for link in each.net_connections("tcp")]
    assert {link.laddr.ip for link in listening} == {"127.0.0.1"}

    async with Client(site.nats) as client, publisher(site.nats) as bare, AsyncExitStack() as streams:
        replies = [await ask(client, request) for request in IN_TURN]
        assert replies[1][1].cached_tokens > 758  # That is the image.

        async with client.run("thinker", "omni", ENDLESS) as cancelled:
            await anext(cancelled)
        await bare.load_becomes(0, 0)

        followers[0].suspend()  # The whole crowd then starts together.
        crowd = asyncio.gather(*(ask(client, request) for request in CROWD))
        await bare.load_becomes(4, 0)
        followers[0].resume()
        replies += await crowd
        assert [tokens for tokens, _ in replies] == expected
        for _, usage in replies[-4:]:
            assert usage.input_tokens + 128 <= 256 < usage.input_tokens + usage.output_tokens - 2

        doomed = await streams.enter_async_context(client.run("thinker", "omni", ENDLESS, window=1))
        await anext(doomed)
        followers[-1].kill()
        with pytest.raises(OmnibusError) as raised:
            await read(doomed)
    assert raised.value.code == "worker_lost"
    assert worker.popen.wait(10) == 1
    assert re.search(f"Rank [1-3] of {size} exited with status -9", worker.output)
    assert have_ended(followers)


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_serve_restarts_a_group_whichever_rank_freezes_and_lets_it_drain(site, tmp_path):
    folder = tiny_chat.checkpoint(tmp_path / "chat")
    stack = site.serve(folder, "--served-model-name", "chat", "--tensor-parallel-size", 2, "--device", "cpu")
    request = {"messages": [tiny_chat.ASK], "temperature": 0, "ignore_eos": True, "max_tokens": 30}

    def chat():
        return sync_http.post(f"{stack.url}/v1/chat/completions", json=request)

    def ranks():
        (worker,) = [child for child in stack.system.children() if "chat" in child.cmdline()]
        return [worker, *worker.children()]

    expected = chat().json()["choices"]
    # The second time both are frozen, so that the follower can do nothing when rank 0 is killed.
    for frozen, reason, is_answered in (
        (slice(1, 2), "Rank 1 of 2 has been frozen", True),
        (slice(2), "frozen for 30 s; killing", False),
    ):
        for process in (group := ranks())[frozen]:
            process.suspend()
        if is_answered:  # The request is sent again once rank 0 has gone, and waits for the restart.
            assert chat().json()["choices"] == expected
        else:
            assert chat().status_code in (502, 503)
        wait_until(lambda: have_ended(group))
        wait_until(lambda: health(stack.url) == 200, 120)
        assert reason in stack.output
        assert chat().json()["choices"] == expected

    async with Client(stack.nats) as client, client.run("thinker", "chat", request, window=1) as stream:
        await anext(stream)
        for process in (group := ranks()):  # A service manager stops a worker so.
            process.send_signal(signal.SIGTERM)
        assert (await read(stream))[1].output_tokens == 30
    stack.signal(signal.SIGTERM)
    wait_until(lambda: have_ended(group))
    assert stack.popen.wait(60) == 0
    assert stack.output.count("so all the ranks stop") == 1


@needs_gpu
def test_more_ranks_than_gpus_are_refused(omni):
    spec = ModelSpec("omni", str(omni), stage="thinker", followers=(Rank(),) * torch.cuda.device_count())
    with pytest.raises(SetupError, match="but torch sees"):
        family_by_name("hyperclovax").load(spec, Client())


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("settings", ["", "enforce_eager = true"], ids=["graphs", "eager"])
async def test_two_gpus_give_the_tokens_of_one(site, omni, settings):
    expected = await tokens_of_one_process(omni, IN_TURN + CROWD, "cuda")
    worker = start_omni(site, omni, f"tensor_parallel = 2\n{OPTIONS}\n{settings}")
    assert "on cuda:1" in worker.output
    async with Client(site.nats) as client:
        replies = [await ask(client, request) for request in IN_TURN]
        replies += await asyncio.gather(*(ask(client, request) for request in CROWD))
    assert [tokens for tokens, _ in replies] == expected
    followers = worker.system.children()
    worker.signal(signal.SIGTERM)
    assert worker.popen.wait(30) == 0
    assert have_ended(followers)
