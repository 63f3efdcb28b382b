"""A stack's voice aliases are checked against the voices of its live models, and the uploads."""

import pytest

from omnibus import Client
from omnibus.errors import SetupError
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.stack.voice_names import check_voice_names
from tests.support.processes import fork_omnibus, free_port


async def test_only_a_voice_that_may_yet_be_uploaded_is_let_through(site, caplog):
    async def check(voice, models=("tone",)):
        stack = Stack(models={name: {"source": name} for name in models}, aliases={"voices": {"onyx": voice}})
        caplog.clear()
        await check_voice_names(stack, await client.discover(), client)
        return "".join(message for message in caplog.messages if "onyx" in message)

    site.stand_in("tone")
    async with Client(site.nats) as client:
        assert await check("NOVA") == await check("Grandma", ["tone", "down"]) == ""
        with pytest.raises(SetupError, match="onyx: 'Grandma' is no voice of the stack"):
            await check("Grandma")
        talker = Stack(pipelines={"talker": {"thinker": "any", "voice": "Grandma"}})
        with pytest.raises(SetupError, match=r"\[pipelines.talker\] voice: 'Grandma' is no voice"):
            await check_voice_names(talker, await client.discover(), client)

        site.stand_in("mimic")
        site.worker("voices")
        with pytest.raises(SetupError, match="Did you mean 'plain'"):
            await check("plian")
        assert "until that voice is uploaded" in await check("Grandma")
        await client.voices("add", name="Grandma", consent="yes", speaker_embedding=[1, 1, 1, 1])
        assert await check("grandma") == ""
        assert "Did you mean 'Grandma'" in await check("Granma")


@pytest.mark.slow
@pytest.mark.real_weights
def test_a_mistyped_voice_stops_serve_once_its_models_have_loaded(tmp_path):
    (tmp_path / "stack.toml").write_text('[models.piper]\n[aliases.voices]\nonyx = "en_US-ljspech-medium"')
    ports = "--port", free_port(), "--nats-port", free_port()
    result = fork_omnibus("serve", tmp_path / "stack.toml", *ports, "--data-dir", tmp_path / "data")
    assert result.returncode == 1
    assert "Did you mean 'en_US-ljspeech-medium'?" in result.stderr
    assert "is ready at" not in result.stdout
