import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper.files import fetch
from tests.support.processes import free_port, health, run_omnibus, wait_until
from tests.support.sound import read_wav
from tests.support.texts import PARAGRAPH

pytestmark = pytest.mark.real_weights


@pytest.fixture
def serve(site):
    return site.serve


def child(stack, word):
    with suppress(psutil.Error):
        return next((process for process in stack.system.children() if word in process.cmdline()), None)
    return None


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_it_starts_offline_restarts_each_part_and_leaves_none_when_killed(serve, tmp_path):
    fetch(ModelSpec("piper", "piper"))
    stack = serve("speech", "--omni", "--trust-remote-code", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert f"ready at {stack.url}" in stack.output
    subprocess.run(stack.output.strip().splitlines()[-1], shell=True, cwd=tmp_path, check=True)
    assert read_wav((tmp_path / "hello.wav").read_bytes())[0].max() > 0.1

    (phonemizer,) = child(stack, "piper").children()
    assert "espeakbridge" in str(phonemizer.memory_maps())
    assert "espeakbridge" not in str(child(stack, "gateway").memory_maps() + stack.system.memory_maps())

    for word in ("gateway", "--jetstream", "piper"):
        dead = child(stack, word)
        dead.kill()
        wait_until(lambda: child(stack, word) not in (None, dead))  # noqa: B023
        wait_until(lambda: health(stack.url) == 200)
        assert httpx.post(f"{stack.url}/v1/audio/speech", json={"input": "Still here."}).status_code == 200

    assert not alive(phonemizer)
    children = stack.system.children(recursive=True)
    assert len(children) == 6  # with the watchdog and the phonemizer
    child(stack, "piper").suspend()
    stack.kill()
    wait_until(lambda: not any(map(alive, children)), 5)


def test_a_stack_file_with_replicas_and_a_stop_that_finishes_the_requests(serve, tmp_path):
    (tmp_path / "two.toml").write_text(
        '[models."My voice"]\nsource = "en_US-john-medium"\nreplicas = 2\nmax_jobs = 3\nthreads = 1\n'
    )
    stack = serve("two.toml", "--host", "0.0.0.0", OMNIBUS_MAX_QUEUE="7")
    rows = run_omnibus("status", "--nats", stack.nats, COLUMNS="200").stdout.splitlines()[1:]
    row = ["My", "voice", "tts", "0/3", "0/7", "0", "0", "omnibus.run.tts.my_voice", "en_US-john-medium"]
    assert [(cells := line.split())[:7] + cells[-2:] for line in rows if "tts" in line] == [row, row]
    assert {link.laddr.ip for link in child(stack, "--jetstream").net_connections()} == {"127.0.0.1"}

    children = stack.system.children()
    request = {"input": PARAGRAPH, "response_format": "pcm"}
    with httpx.stream("POST", f"{stack.url}/v1/audio/speech", json=request) as response:
        stack.signal(signal.SIGINT)
        assert len(response.read()) / 2 / 22_050 > 10
    assert stack.popen.wait(10) == 0
    assert not any(map(alive, children))
    assert "Traceback" not in stack.output


def test_it_uses_a_given_broker_and_name(serve, site):
    flags = ["--served-model-name", "reader", "--api-key", "sesame", "--host", "0.0.0.0"]
    stack = serve("rhasspy/piper-voices", "--nats", site.nats, *flags)
    assert child(stack, "--jetstream") is None
    models, key = f"{stack.url}/v1/models", {"Authorization": "Bearer sesame"}
    assert [model["id"] for model in httpx.get(models, headers=key).json()["data"]] == ["reader"]
    assert httpx.get(models).status_code == 401
    seen = [
        stack.output,
        *(each.cmdline() for each in stack.system.children()),
        child(stack, "reader").environ(),
    ]
    assert ("sesame" in str(seen), "no API key" in stack.output) == (False, False)


def test_a_first_start_shows_the_download(serve, tmp_path):
    stack = serve("speech", HF_HUB_CACHE=str(tmp_path / "hub"))
    assert "Downloading en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx from" in stack.output
    assert "100%" in stack.output


def test_a_worker_that_cannot_load_fails_the_start_and_leaves_nothing(tmp_path):
    for name in ("broken.onnx", "broken.onnx.json"):
        (tmp_path / name).write_text("{}")
    ports = free_port(), free_port()
    result = run_omnibus(
        "serve", ".", "--port", ports[0], "--nats-port", ports[1], "--data-dir", "d", cwd=tmp_path
    )
    assert result.returncode == 1
    assert "do not load as a Piper voice" in result.stderr
    assert "Traceback" not in result.stderr
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_what_stops_a_start_is_one_clear_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy, nowhere = taken.getsockname()[1], f"127.0.0.1:{free_port()}"
        cases = {
            f"serve --port {busy}": f"Port {busy} is in use",
            f"serve --nats-port {busy}": "--nats-port",
            f"gateway --port {busy}": "--port",
            f"serve --nats nats://{nowhere}": f"Cannot connect to a NATS broker at nats://{nowhere}",
            "serve pipr": "piper, qwen3-tts, smollm2, stable-audio, voxcpm2, voxtral-tts, whisper.",
            "serve en_US-nobody-medium": "Cannot download en/en_US/nobody/medium",
            "serve missing.toml": "Cannot read the stack file",
            "serve .": "holds no checkpoint",
            "serve --device cuda": "piper runs on the CPU",
            "serve --deploy-config x.yaml": "stack file",
            "serve --namespace a.b": "letters, digits",
            "worker piper --stage thinker": "It has: tts",
            "gateway --stack nope": "--stack takes a .toml file",
            "worker other --stack default": "Names: assistant, piper, smollm2, whisper",
            "serve piper --thinker smollm2": "this stack has none",
            "serve --thinker whisper": "'whisper' is no thinker of the stack",
        }

        def attempt(case):
            ports = {"OMNIBUS_PORT": str(free_port()), "OMNIBUS_NATS_PORT": str(free_port())}
            places = {"OMNIBUS_DATA_DIR": str(tmp_path / "data"), "HF_ENDPOINT": f"http://{nowhere}"}
            return run_omnibus(*case.split(), cwd=tmp_path, **ports, **places)

        with ThreadPoolExecutor(2) as pool:
            for (case, says), result in zip(cases.items(), pool.map(attempt, cases), strict=True):
                lines = result.stderr.splitlines()
                assert (result.returncode, len(lines)) == (1, 1), (case, result.stderr)
                assert says in lines[0], case


def test_a_stack_without_a_speech_model_keeps_voices_across_restarts(serve, tmp_path):
    stack = serve("voices")
    upload = {"name": "kept", "consent": "yes", "speaker_embedding": "[1, 2, 3]"}
    assert httpx.post(f"{stack.url}/v1/audio/voices", data=upload).status_code == 200
    second = run_omnibus(
        "serve", "voices", "--port", free_port(), "--nats-port", free_port(), "--data-dir", tmp_path / "data"
    )
    assert "Another stack keeps its voices" in second.stderr
    children = stack.system.children()
    stack.kill()
    wait_until(lambda: not any(map(alive, children)))

    url = f"{serve('voices').url}/v1/audio/voices"
    assert httpx.get(url).json()["voices"] == ["default", "kept"]
    assert httpx.delete(f"{url}/kept").status_code == 200
