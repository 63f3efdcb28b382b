import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper.files import DEFAULT_VOICE, REPOSITORY, fetch
from tests.support.hub import hub
from tests.support.processes import OMNIBUS, Site, fork_omnibus, free_port, health, sync_http, wait_until
from tests.support.sound import read_wav
from tests.support.texts import PARAGRAPH
from tests.support.tools import require_tool

pytestmark = pytest.mark.real_weights


@pytest.fixture
def serve(site):
    return site.serve


def find_child(stack, word):
    with suppress(psutil.Error):
        return next((process for process in stack.system.children() if word in process.cmdline()), None)
    return None


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_serve_starts_offline_restarts_each_part_and_leaves_none_when_killed(serve):
    fetch(ModelSpec("piper", "piper"))
    stack = serve("speech", "--omni", "--trust-remote-code", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert f"ready at {stack.url}" in stack.output

    (phonemizer,) = find_child(stack, "piper").children()
    assert "espeakbridge" in str(phonemizer.memory_maps())
    assert "espeakbridge" not in str(find_child(stack, "gateway").memory_maps() + stack.system.memory_maps())

    for word in ("gateway", "--jetstream", "piper"):
        dead = find_child(stack, word)
        dead.kill()
        wait_until(lambda: find_child(stack, word) not in (None, dead))  # noqa: B023
        wait_until(lambda: health(stack.url) == 200)
        assert (
            sync_http.post(f"{stack.url}/v1/audio/speech", json={"input": "Still here."}).status_code == 200
        )

    assert not is_alive(phonemizer)
    children = stack.system.children(recursive=True)
    assert len(children) == 6  # These include the watchdog and the phonemizer.
    folder = Path(find_child(stack, "piper").environ()["OMNIBUS_HEALTH_FILE"]).parent
    find_child(stack, "piper").suspend()
    stack.kill()
    wait_until(lambda: not any(map(is_alive, children)), 5)
    assert not folder.exists()


def test_a_stack_file_with_replicas_and_a_stop_that_finishes_the_requests(serve, tmp_path):
    (tmp_path / "two.toml").write_text(
        '[models."My voice"]\nsource = "en_US-john-medium"\nreplicas = 2\nmax_jobs = 3\nthreads = 1\n'
    )
    stack = serve("two.toml", "--host", "0.0.0.0", OMNIBUS_MAX_QUEUE="7")
    rows = fork_omnibus("status", "--nats", stack.nats, COLUMNS="200").stdout.splitlines()[1:]
    row = ["My", "voice", "tts", "0/3", "0/7", "0", "0", "omnibus.run.tts.my_voice", "en_US-john-medium"]
    assert [(cells := line.split())[:7] + cells[-2:] for line in rows if "tts" in line] == [row, row]
    assert {link.laddr.ip for link in find_child(stack, "--jetstream").net_connections()} == {"127.0.0.1"}

    children = stack.system.children()
    request = {"input": PARAGRAPH, "seed": 1, "response_format": "pcm"}
    with sync_http.stream("POST", f"{stack.url}/v1/audio/speech", json=request) as response:
        stack.signal(signal.SIGINT)
        assert len(response.read()) / 2 / 22_050 > 10
    assert stack.popen.wait(10) == 0
    assert not any(map(is_alive, children))
    assert "Traceback" not in stack.output


def test_a_stop_while_a_model_loads_is_clean(site):
    command = [*OMNIBUS, "serve", "piper", "--nats", site.nats, "--port", free_port()]
    stack = site.spawn(command, "The piper worker is starting.", cwd=site.folder).ready()
    stack.signal(signal.SIGINT)
    assert stack.popen.wait(60) == 0
    assert "Omnibus is ready" not in stack.output
    assert "Traceback" not in stack.output


@pytest.fixture(scope="module")
def first_start(tmp_path_factory):
    """A stack with an empty model cache, a broker that it is given, a served name and a key."""
    folder = tmp_path_factory.mktemp("first-start")
    published = folder / "voices" / "en" / "en_US" / "ljspeech" / "medium"
    published.mkdir(parents=True)
    files = fetch(ModelSpec("piper", "piper"))[DEFAULT_VOICE]
    for file in (files.graph, files.config):
        (published / file.name).symlink_to(file)
    flags = ["--served-model-name", "reader", "--api-key", "sesame", "--host", "0.0.0.0"]
    with hub({REPOSITORY: folder / "voices"}, folder / "cache") as server, Site(folder) as site:
        yield site.serve(REPOSITORY, "--nats", site.nats, *flags, **server.environment)


def test_a_first_start_shows_the_download(first_start):
    assert "Downloading en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx from" in first_start.output
    assert "100%" in first_start.output


def test_the_printed_example_speaks(first_start, tmp_path):
    require_tool("curl")
    (example,) = [line for line in first_start.output.splitlines() if line.startswith("curl ")]
    subprocess.run(example.replace("Bearer KEY", "Bearer sesame"), shell=True, cwd=tmp_path, check=True)
    assert read_wav((tmp_path / "hello.wav").read_bytes())[0].max() > 0.1


def test_serve_uses_a_given_broker_name_and_key_and_never_shows_the_key(first_start):
    stack = first_start
    assert find_child(stack, "--jetstream") is None
    models, key = f"{stack.url}/v1/models", {"Authorization": "Bearer sesame"}
    assert [model["id"] for model in sync_http.get(models, headers=key).json()["data"]] == ["reader"]
    assert sync_http.get(models).status_code == 401
    assert "sesame" not in stack.output
    assert "sesame" not in str([each.cmdline() for each in stack.system.children()])
    assert "sesame" not in str(find_child(stack, "reader").environ())
    assert "no API key" not in stack.output


def test_a_worker_that_cannot_load_fails_the_start_and_leaves_nothing(tmp_path):
    for name in ("broken.onnx", "broken.onnx.json"):
        (tmp_path / name).write_text("{}")
    ports = free_port(), free_port()
    result = fork_omnibus(
        "serve", ".", "--port", ports[0], "--nats-port", ports[1], "--data-dir", "d", cwd=tmp_path
    )
    assert result.returncode == 1
    assert "does not load as a Piper voice" in result.stderr
    assert "Traceback" not in result.stderr
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("serve --port {busy}", "Port {busy} is in use"),
        ("serve --nats-port {busy}", "--nats-port"),
        ("gateway --port {busy}", "--port"),
        ("serve --wyoming-port {busy}", "--wyoming-port"),
        ("wyoming --port {busy}", "--port"),
        ("serve --nats nats://{nowhere}", "Cannot connect to a NATS broker at nats://{nowhere}"),
        (
            "serve pipr",
            "piper, qwen3-tts, smollm2, stable-audio, step-audio2, vevo2, voxcpm2, voxtral-tts, whisper.",
        ),
        ("serve en_US-nobody-medium", "Cannot download en/en_US/nobody/medium"),
        ("serve whisper-small", "Did you mean 'openai/whisper-small'?"),
        ("serve openai/whisper-smal", "Did you mean 'openai/whisper-small'?"),
        ("serve opnai/whisper-small", "Did you mean 'openai/whisper-small'?"),
        ("serve speach", "Did you mean 'speech'?"),
        ("serve missing.toml", "Cannot read the stack file"),
        ("serve .", "holds no checkpoint"),
        ("serve --device cuda", "piper runs on the CPU"),
        ("serve --deploy-config x.yaml", "stack file"),
        ("serve --namespace a.b", "letters, digits"),
        ("worker piper --stage thinker", "It has: tts"),
        ("gateway --stack nope", "--stack takes a .toml file"),
        ("worker other --stack default", "Names: assistant, piper, smollm2, whisper"),
        ("serve piper --thinker smollm2", "this stack has none"),
        ("serve --thinker whisper", "'whisper' is no thinker of the stack"),
    ],
)
def test_a_mistake_that_stops_a_start_is_one_clear_line(tmp_path, command, says):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        places = {"busy": taken.getsockname()[1], "nowhere": f"127.0.0.1:{free_port()}"}
        result = fork_omnibus(
            *command.format(**places).split(),
            cwd=tmp_path,
            OMNIBUS_PORT=str(free_port()),
            OMNIBUS_NATS_PORT=str(free_port()),
            OMNIBUS_DATA_DIR=str(tmp_path / "data"),
            HF_ENDPOINT=f"http://{places['nowhere']}",
        )
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert says.format(**places) in result.stderr


def test_a_stack_without_a_speech_model_keeps_voices_across_restarts(serve, tmp_path):
    stack = serve("voices")
    upload = {"name": "kept", "consent": "yes", "speaker_embedding": "[1, 2, 3]"}
    assert sync_http.post(f"{stack.url}/v1/audio/voices", data=upload).status_code == 200
    second = fork_omnibus(
        "serve", "voices", "--port", free_port(), "--nats-port", free_port(), "--data-dir", tmp_path / "data"
    )
    assert "Another stack keeps its voices" in second.stderr
    children = stack.system.children()
    stack.kill()
    wait_until(lambda: not any(map(is_alive, children)))

    url = f"{serve('voices').url}/v1/audio/voices"
    assert sync_http.get(url).json()["voices"] == ["default", "kept"]
    assert sync_http.delete(f"{url}/kept").status_code == 200
