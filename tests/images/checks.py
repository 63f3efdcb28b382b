"""Uses the images as docs/deploy.md says to. Each function is a check, and fails by an exception."""

import base64
import re
import shutil
import subprocess
import tomllib
from urllib.parse import urljoin

import httpx

from tests.images.containers import Container, broker, up
from tests.support.compose import compose
from tests.support.dockerfile import IMPORT_EVERYTHING
from tests.support.processes import ROOT, wait_until
from tests.support.sound import read_wav, word_error_rate

SENTENCE = "The quick brown fox jumps over the lazy dog."
VOICE = "en_US-ljspeech-medium"
STACK_FILE = f"""
[models.reader]
source = "my-voices"

[models.ears]
source = "openai/whisper-base"

[aliases.voices]
narrator = "{VOICE}"
"""

http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, trust_env=False)


def call(method, path, **content):
    response = http.request(method, path, **content)
    assert response.status_code == 200, f"{path} gave {response.status_code}: {response.text}"
    return response


def speak(**fields):
    return call("POST", "/v1/audio/speech", json={"input": SENTENCE, "seed": 1} | fields).content


def assert_says_the_sentence(audio):
    heard = call("POST", "/v1/audio/transcriptions", files={"file": audio}).json()["text"]
    print(f"Heard: {heard}")
    assert word_error_rate(SENTENCE, heard) < 0.25


def states():
    return {row["model"]: row["state"] for row in call("GET", "/v1/stack/models").json()["data"]}


def fill_the_cache(folder, options):
    with Container("whisper", compose()["whisper"], folder) as container:
        container.run("omnibus", "pull", "default", "--no-broker", options=options)


def check_contents(service, folder):
    """The image has every file of the package, and every library that its modules import."""
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    files = subprocess.check_output(["git", "ls-files", *wheel["packages"]], cwd=ROOT, text=True).split()
    with Container(service, compose(profile="*")[service], folder) as container:
        (installed,) = container.root.glob("opt/omnibus/lib/*/site-packages")
        missing = [file for file in files if not (installed / file.partition("/")[2]).exists()]
        assert not missing, f"The image of {service} lacks {missing}."
        container.run("pip", "check")
        if (installed / "torch").exists():
            container.run("python", "-c", IMPORT_EVERYTHING)


def check_default_stack(folder):
    """Return the speech that it made."""
    services = compose(profile="wyoming")
    with up(services, [name for name in services if name != "nats"], folder) as containers:
        speech = speak(response_format="mp3")
        assert_says_the_sentence(speech)
        assert VOICE.lower() in call("GET", "/v1/audio/voices").json()["voices"]

        chat = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["text", "audio"]}
        reply = call("POST", "/v1/chat/completions", json=chat | {"max_tokens": 8, "temperature": 0}).json()
        samples, _ = read_wav(base64.b64decode(reply["choices"][0]["message"]["audio"]["data"]))
        assert samples.max() > 0.1

        for page in ("/", "/docs"):
            assets = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', call("GET", page).text)
            assert assets, f"{page} names no script."
            for asset in assets:
                assert "//" not in asset, f"{page} needs {asset}, which the image does not have."
                call("GET", urljoin(page, asset))

        piper = containers["piper"]
        call("POST", "/v1/stack/unload", json={"model": "piper"})
        wait_until(lambda: states()["piper"] == "unloaded")
        assert len(piper.processes) == 1, "An unloaded model still has its process."
        (piper.root / "tmp/omnibus-health").unlink()  # Otherwise the check could pass on an old touch.
        wait_until(piper.is_healthy)
        assert containers["gateway"].is_healthy()
        assert_says_the_sentence(speak())
        containers["gateway"].run("omnibus", "models", "unload", "whisper")
        assert {"piper": "ready", "whisper": "unloaded"}.items() <= states().items()
    return speech


def check_own_stack_file(folder):
    own = folder / "own-stack"
    (own / "my-voices").mkdir(parents=True)
    for file in (folder / "models").rglob(f"{VOICE}.onnx*"):
        shutil.copyfile(file, own / "my-voices" / file.name)
    (own / "stack.toml").write_text(STACK_FILE)
    services = compose(profile="own", OMNIBUS_FOLDER=str(own))
    with up(services, ["gateway", "own", "voices"], folder) as containers:
        assert_says_the_sentence(speak(voice="narrator"))

        # An editor replaces the file, which a mount of the file alone would not show.
        (own / "edited").write_text(STACK_FILE.replace("reader", "speaker").replace("narrator", "host"))
        (own / "edited").replace(own / "stack.toml")
        containers["own"].run("omnibus", "reload")
        assert set(states()) == {"speaker", "ears"}
        assert_says_the_sentence(speak(model="speaker", voice="host"))
        wait_until(containers["gateway"].is_healthy)


def check_own_checkpoint(service, folder, speech):
    own = folder / "own-checkpoint"
    (snapshot,) = (folder / "models").glob("hub/models--openai--whisper-base/snapshots/*")
    shutil.copytree(snapshot, own)
    services = compose(profile=service, OMNIBUS_FOLDER=str(own), OMNIBUS_IDLE_UNLOAD="2")
    services[service]["environment"]["CUDA_VISIBLE_DEVICES"] = "-1"  # A GPU service stops if it finds no GPU.
    with up(services, ["gateway", service, "voices"], folder):
        wait_until(lambda: states() == {"own": "unloaded"})
        assert_says_the_sentence(speech)

    for private in (own, own / "model.safetensors"):
        private.chmod(0o700)
        with broker(folder), Container(service, services[service], folder) as container:
            output = container.run_to_failure()
            assert "10001 may not read" in output
            assert "Traceback" not in output
        private.chmod(0o755)
