"""The compose file, without a Docker engine."""

import json
import os
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from omnibus_deploy.nats_server import find_nats_server, version_of
from omnibus_deploy.stack import Stack
from tests.support.processes import OMNIBUS, ROOT, free_port, health, wait_until
from tests.support.sound import read_wav


def compose_command():
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            return command
    assert not os.environ.get("CI"), ".ci/run installs Compose's client"
    pytest.skip("Docker Compose's client is not installed")


def test_compose_accepts_the_file_and_publishes_only_the_gateway_on_loopback():
    config = subprocess.run(
        [*compose_command(), "config"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    services = yaml.safe_load(config.stdout)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["gateway"]
    assert "127.0.0.1" in str(services["gateway"]["ports"])
    assert services["nats"]["image"].startswith("nats:")
    assert services["nats"]["command"][-1] in str(services["nats"]["volumes"])
    assert re.search(r"store_dir: (.*)", (ROOT / "deploy" / "nats.conf").read_text())[1] in str(
        services["nats"]["volumes"]
    )
    assert "kokoro" in subprocess.check_output(
        [*compose_command(), "--profile", "kokoro", "config"], cwd=ROOT, text=True
    )


@pytest.mark.parametrize("profile", ["sound", "image", "qwen3-tts", "voxcpm2"])
def test_a_gpu_profile_runs_its_stacks_model_with_torch_and_a_token(profile):
    command, environment = (
        [*compose_command(), "--profile", profile, "config"],
        os.environ | {"HF_TOKEN": "hf_mine"},
    )
    service = yaml.safe_load(subprocess.check_output(command, cwd=ROOT, env=environment))["services"][profile]
    _, model, _, stack = service["command"]
    assert list(Stack.named(stack).models) == [model]
    assert service["build"]["args"] == {"EXTRAS": "[torch]"}
    assert service["environment"] == {"OMNIBUS_NATS": "nats://nats:4222", "HF_TOKEN": "hf_mine"}
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_a_model_of_several_stages_has_a_service_for_each_and_a_gpu_for_each_that_needs_one():
    config = subprocess.check_output([*compose_command(), "--profile", "hyperclovax", "config"], cwd=ROOT)
    gpus = {}
    for service in (each for each in yaml.safe_load(config)["services"].values() if "profiles" in each):
        _, model, _, stack, _, stage = service["command"]
        family, _ = Stack.named(stack).models[model].resolve(model, stage=stage)
        reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {"devices": [{}]})
        gpus[stage] = reserved["devices"][0].get("device_ids")
    assert [gpus[stage] for stage in family.stages] == [["0"], ["1"], ["2"], None]


@pytest.mark.real_weights
def test_the_services_own_commands_speak(site, tmp_path):
    """Only the addresses and the volume's path, which Docker would provide, are replaced."""
    nats_port, port = str(free_port()), str(free_port())
    local = {
        "nats:4222": f"127.0.0.1:{nats_port}",
        "0.0.0.0": "127.0.0.1",
        "8000": port,
        "/data": str(tmp_path),
    }

    def localised(text):
        return re.sub("|".join(map(re.escape, local)), lambda match: local[match[0]], text)

    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    broker_config = localised((ROOT / "deploy" / "nats.conf").read_text()).replace("4222", nats_port)
    if version_of(find_nats_server()) < (2, 10):  # the image is newer
        broker_config = re.sub("sync_interval.*", "", broker_config)
    (tmp_path / "omnibus.conf").write_text(broker_config)
    local["/etc/nats"] = str(tmp_path)
    for service in [service for service in reversed(services.values()) if "profiles" not in service]:
        if "build" in service:
            dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
            assert json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.M)[1]) == ["omnibus"]
            program = OMNIBUS
        else:
            program = [find_nats_server(), "--addr", "127.0.0.1"]
        environment = {key: localised(value) for key, value in service.get("environment", {}).items()}
        site.spawn([*program, *map(localised, service["command"])], "", cwd=tmp_path, **environment)

    url = f"http://127.0.0.1:{port}"
    wait_until(lambda: health(url) == 200, 200)
    _, _, *check = map(localised, services["gateway"]["healthcheck"]["test"])
    subprocess.run([OMNIBUS[0], *check], check=True)
    samples, rate = read_wav(
        httpx.post(f"{url}/v1/audio/speech", json={"input": "Hello from compose."}).content
    )
    assert 0.7 < len(samples) / rate < 3
    assert samples.max() > 0.1
    chat = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["text", "audio"], "max_tokens": 5}
    assert httpx.post(f"{url}/v1/chat/completions", json=chat, timeout=60).json()["choices"][0]["message"][
        "audio"
    ]["data"]
    assert "en_us-ljspeech-medium" in httpx.get(f"{url}/v1/audio/voices").json()["voices"]
