"""The Compose files and the images' workflow, without a Docker engine."""

import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info

from omnibus import Client, OmnibusError
from omnibus_deploy.stack.config import SHIPPED_STACKS_DIR, Stack
from omnibus_deploy.supervisor.nats_server import find_nats_server, read_version
from omnibus_services.registry import FAMILIES, family_by_name
from tests.support.compose import compose
from tests.support.dockerfile import image
from tests.support.processes import OMNIBUS, ROOT, free_port, health, sync_http, wait_until
from tests.support.sound import read_wav
from tests.support.tools import require_tool

SECRETS = {"STACK_PASSWORD": "1stack", "APP_PASSWORD": "2app", "EDITOR_PASSWORD": "3editor"}
GPU_STACKS = sorted({path.stem for path in SHIPPED_STACKS_DIR.iterdir()} - {"default", "speech"})


def published_hosts(services):
    return {name: each["ports"][0]["host_ip"] for name, each in services.items() if "ports" in each}


def test_the_broker_is_published_only_by_an_overlay_and_to_the_network_only_with_passwords():
    services = compose()
    assert set(services) == {"nats", "gateway", "voices", "turns", *Stack.load("default").workers}
    assert published_hosts(services) == {"gateway": "127.0.0.1"}
    assert published_hosts(compose("local-broker")) == {"gateway": "127.0.0.1", "nats": "127.0.0.1"}
    assert published_hosts(compose("head", **SECRETS)) == {"gateway": "127.0.0.1", "nats": "0.0.0.0"}
    assert "_PASSWORD" in compose("head")
    assert "OMNIBUS_HEAD" in compose("join", **SECRETS)
    assert set(compose("join", OMNIBUS_HEAD="head", **SECRETS)) == {"turns", *Stack.load("default").workers}


def test_wyoming_is_published_only_by_its_profile_and_does_not_follow_the_gateways_address():
    opened = compose(profile="wyoming", OMNIBUS_HOST="0.0.0.0")
    assert published_hosts(opened) == {"gateway": "0.0.0.0", "wyoming": "127.0.0.1"}
    assert published_hosts(compose(profile="wyoming", OMNIBUS_WYOMING_HOST="0.0.0.0"))["wyoming"] == "0.0.0.0"


def test_a_pipeline_brings_turn_detection_in_an_image_that_has_its_model():
    services = compose(profile="hyperclovax")
    assert all("turns" in services[name]["depends_on"] for name in ("assistant", "hyperclovax"))
    assert services["turns"]["build"]["target"] == "worker-cpu"


def test_a_models_page_makes_that_model_the_gateways_default():
    for page in (ROOT / "docs/models").glob("*.md"):
        commands = re.findall(r"(\S*) ?docker compose (?:up gateway|--profile) (\S+)", page.read_text())
        assert commands[0][1] == page.stem
        assert all(prefix == f"OMNIBUS_STACK={stack}" and stack in GPU_STACKS for prefix, stack in commands)
    assert compose(OMNIBUS_STACK="voxcpm2")["gateway"]["environment"]["OMNIBUS_STACK"] == "voxcpm2"


@pytest.mark.parametrize("stack", ["default", *GPU_STACKS])
def test_a_stack_has_a_service_for_each_worker_in_an_image_that_can_run_it(stack):
    services, config = compose(profile=stack, HF_TOKEN="hf_mine", OMNIBUS_IDLE_UNLOAD="9"), Stack.load(stack)
    workers = []
    for name, entry in config.models.items():
        # Only the hub can tell the family of an image model.
        family = family_by_name(entry.source) or FAMILIES[-1]
        workers += [
            (name, stage if len(family.stages) > 1 else None, family.torch) for stage in family.stages
        ]
    for name, stage, torch in [*workers, *((name, None, False) for name in config.pipelines)]:
        command = ["worker", name, "--stack", stack, *(["--stage", stage] if stage else [])]
        (service,) = [each for each in services.values() if each["command"] == command]
        build = (
            "worker"
            if not torch or stage == "pipeline"
            else "worker-cpu"
            if stack == "default"
            else "worker-cuda"
        )
        assert service["build"]["target"] == build
        assert not {"ports", "container_name"} & set(service)  # Either would prevent --scale.
        volumes = {volume["source"]: volume["target"] for volume in service["volumes"]}
        assert all(
            target.removeprefix("/home/omnibus/") in image(build)["folders"] for target in volumes.values()
        )
        assert volumes["models"] == "/home/omnibus/.cache/huggingface"
        assert volumes["cache"] == "/home/omnibus/.cache/omnibus"
        passed = {"HF_TOKEN": "hf_mine", "OMNIBUS_MANAGED": "1", "OMNIBUS_IDLE_UNLOAD": "9"}
        assert passed.items() <= service["environment"].items()
        assert (service["restart"], service["logging"]) == ("unless-stopped", {"driver": "local"})
        if build == "worker-cuda":
            assert service["environment"]["OMNIBUS_GPU_LOCKS"] == volumes["gpus"]
            assert volumes["triton"] == "/home/omnibus/.triton"
            assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_a_thinker_that_may_be_split_has_shared_memory_and_takes_a_size():
    thinker = compose(profile="hyperclovax", OMNIBUS_TENSOR_PARALLEL_SIZE="4")["hyperclovax-thinker"]
    assert thinker["environment"]["OMNIBUS_TENSOR_PARALLEL_SIZE"] == "4"
    assert thinker["shm_size"] in ("1gb", str(2**30))


@pytest.mark.parametrize(("name", "target"), [("own", "worker-cpu"), ("own-cuda", "worker-cuda")])
def test_one_variable_gives_a_folder_to_its_worker_and_to_all_that_route_requests(name, target):
    services = compose(profile="*", OMNIBUS_FOLDER="../my models")
    assert (services[name]["command"], services[name]["build"]["target"]) == (["worker", "own"], target)
    mount = {"source": str(ROOT.parent / "my models"), "target": "/home/omnibus/own", "read_only": True}
    for each in (name, "gateway", "wyoming"):
        assert mount.items() <= services[each]["volumes"][-1].items()
    assert all(services[each]["command"][-2:] == ["--stack", "own"] for each in ("gateway", "wyoming"))


def test_without_that_variable_the_gateway_keeps_its_stack_and_mounts_a_folder_that_exists():
    gateway = compose()["gateway"]
    assert "--stack" not in gateway["command"]
    assert Path(gateway["volumes"][0]["source"]).is_dir()


def test_the_workflow_passes_actionlint():
    subprocess.run([*require_tool("actionlint"), *(ROOT / ".github" / "workflows").iterdir()], check=True)


async def silence():
    yield bytes(3200)


@pytest.mark.real_weights
async def test_the_services_own_commands_speak_across_a_head_and_a_machine_that_joins(site, tmp_path):
    """Only the addresses and the paths, which Docker would provide, are replaced."""
    nats_port, port = str(free_port()), str(free_port())
    local = {"nats:4222": f"127.0.0.1:{nats_port}", "4222": nats_port, "0.0.0.0": "127.0.0.1", "8000": port}
    local |= {"/data": str(tmp_path / "data"), "/etc/nats/omnibus": str(tmp_path), "10300": str(free_port())}

    def localise(text):
        return re.sub("|".join(map(re.escape, local)), lambda match: local[match[0]], text)

    head = compose("head", "wyoming", **SECRETS, OMNIBUS_API_KEY="sesame")
    joined = compose("join", "kokoro", **SECRETS, OMNIBUS_HEAD=local["nats:4222"])
    assert {"source": "nats", "target": "/data"}.items() <= head["nats"]["volumes"][0].items()
    assert head["nats"]["volumes"][1]["source"] == str(ROOT / "deploy" / "nats")
    for config in (ROOT / "deploy" / "nats").iterdir():
        text = localise(config.read_text())
        too_old = read_version(find_nats_server()) < (2, 10)  # The image's broker is newer.
        (tmp_path / config.name).write_text(re.sub("sync_interval.*", "", text) if too_old else text)

    checks = []
    for name, service in reversed((head | {"piper": joined["piper"]}).items()):
        environment = {
            key: value if name == "piper" else localise(value)
            for key, value in service["environment"].items()
        }
        program = [find_nats_server(), "--addr", "127.0.0.1"]
        if "build" in service:
            program, made = OMNIBUS, image(service["build"]["target"])
            environment |= {key: str(tmp_path / name) for key in made["ENV"] if key == "OMNIBUS_HEALTH_FILE"}
            check = service["healthcheck"]["test"][1:] if "healthcheck" in service else made["HEALTHCHECK"]
            checks.append(
                ([OMNIBUS[0] if word == "python" else localise(word) for word in check], environment)
            )
            assert subprocess.run(checks[-1][0], env=os.environ | environment, capture_output=True).returncode
        site.spawn([*program, *map(localise, service["command"])], "", cwd=tmp_path, **environment)

    url = f"http://127.0.0.1:{port}"
    wait_until(lambda: health(url) == 200, 200)
    for check, environment in checks:
        wait_until(lambda: subprocess.run(check, env=os.environ | environment).returncode == 0)  # noqa: B023
    with pytest.raises(OmnibusError, match="Authorization"):
        await Client(local["nats:4222"]).__aenter__()
    async with (
        Client(f"nats://app:{SECRETS['APP_PASSWORD']}@{local['nats:4222']}") as app,
        app.detect_turns(silence(), 16_000) as frames,
    ):
        assert [frame.type async for frame in frames][-1] == "end"
    async with AsyncTcpClient("127.0.0.1", int(local["10300"])) as wyoming:
        await wyoming.write_event(Describe().event())
        assert Info.from_event(await wyoming.read_event()).asr[0].models[0].name == "whisper"
    assert sync_http.get(f"{url}/v1/models").status_code == 401
    with httpx.Client(base_url=f"{url}/v1", headers={"Authorization": "Bearer sesame"}, timeout=60) as http:
        samples, rate = read_wav(
            http.post("audio/speech", json={"input": "Hello from compose.", "seed": 1}).content
        )
        assert 0.7 < len(samples) / rate < 3
        assert samples.max() > 0.1
        chat = {
            "messages": [{"role": "user", "content": "Hi"}],
            "modalities": ["text", "audio"],
            "max_tokens": 5,
            "temperature": 0,
        }
        assert http.post("chat/completions", json=chat).json()["choices"][0]["message"]["audio"]["data"]
        assert "en_us-ljspeech-medium" in http.get("audio/voices").json()["voices"]
