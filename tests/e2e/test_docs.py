"""The manual's examples and schemas are the product's."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest

from omnibus.errors import HTTP_STATUS
from omnibus.protocol.frames import CONTROLS, REPLIES
from omnibus.schemas import schemas
from omnibus_deploy.stack.config import Stack
from tests.support.bare import publisher
from tests.support.manual import examples
from tests.support.processes import ROOT, clean_environment
from tests.support.sound import read_wav

DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]


@pytest.mark.real_weights
@pytest.mark.parametrize("page", ["docs/protocol.md", "docs/client.md", "docs/http-api.md"])
def test_the_python_example_speaks(shared_site, tmp_path, page):
    code = examples(page, "python")[0]
    code = code.replace("nats://127.0.0.1:4222", shared_site.nats).replace(
        "http://127.0.0.1:8000", shared_site.front.url
    )
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=clean_environment(), check=True, timeout=60
    )
    samples, rate = read_wav((tmp_path / "hello.wav").read_bytes())
    assert rate == 22_050
    assert 0.8 < len(samples) / rate < 5
    assert samples.max() > 0.1


def test_the_stack_file_example_is_valid(tmp_path):
    (tmp_path / "stack.toml").write_text(examples("docs/stacks.md", "toml")[0])
    stack = Stack.from_sources([str(tmp_path / "stack.toml")])
    stack.check_names()
    assert {entry.resolve(name)[0].name for name, entry in stack.models.items()} == {
        "piper",
        "whisper",
        "openai-server",
    }


def test_the_published_schemas_are_the_models():
    published = {path.stem: json.loads(path.read_text()) for path in (DOCS / "schemas").glob("*.json")}
    assert published == schemas(), "run: .venv/bin/python -m omnibus.schemas docs/schemas"


async def test_real_frames_fit_the_published_schema(shared_site):
    base = jsonschema.Draft202012Validator
    with_bytes = base.TYPE_CHECKER.redefine("string", lambda _, value: isinstance(value, str | bytes))
    validator = jsonschema.validators.extend(base, type_checker=with_bytes)(schemas()["reply"])
    calls = [
        ("tts.tone", {"input": "a"}),
        ("tts.tone", {}),
        ("echo.echo", {"pixels": [2, 2, 3], "texts": [10**6]}),
    ]
    async with publisher(shared_site.nats) as bare:
        frames = [frame for call in calls for frame in await (await bare.call(*call)).rest()]
    assert {frame["type"] for frame in frames} == {"audio", "end", "error", "text", "image", "part"}
    assert all(map(validator.is_valid, frames))
    assert not validator.is_valid({"type": "end"})


def test_the_protocol_page_names_every_message_and_error():
    page = (DOCS / "protocol.md").read_text()
    assert [name for name in (*REPLIES, *CONTROLS, *HTTP_STATUS) if f"`{name}`" not in page] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())  # Marks in code look like links.
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


def test_every_source_file_that_the_manual_names_exists():
    tops = ("shared", "gateway", "services", "deploy", "tests", "examples")
    paths = [
        f"{path}/" if path.is_dir() else str(path)
        for top in tops
        for path in (ROOT / top, *(ROOT / top).rglob("*"))
    ]
    for page in (DOCS / f"{name}.md" for name in ("architecture", "engine", "adding-a-model", "testing")):
        for name in re.findall(r"`([\w/…]+(?:\.py|/))`", page.read_text()):
            ending = "/" + name.split("…/")[-1]
            is_elsewhere = name.startswith(("beeper/", "hummer/", "docs/"))
            assert is_elsewhere or any(path.endswith(ending) for path in paths), (page.name, name)
