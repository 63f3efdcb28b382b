"""The playground follows its models as they start, fail, unload and load again, with no reload."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress

import psutil
import pytest
from playwright.async_api import expect

from tests.support.browser import PHONE, panel_of, playground, screenshot, unlock
from tests.support.processes import OMNIBUS, in_parallel, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.real_weights]
KEY = "sesame"
STACK = """
[models.reader]
source = "piper"
threads = 1
[models.broken]
source = "broken"
[pipelines.talker]
thinker = "parrot"
tts = "reader"
[defaults]
speech = "reader"
"""


@asynccontextmanager
async def start_held(manager, model):
    """Freeze the model's next process, so that it stays `starting` or `loading`."""

    def find():
        with suppress(psutil.Error):
            return [each for each in manager.system.children() if each.cmdline()[4:6] == ["worker", model]]

    def freeze():
        (process,) = wait_until(find)
        process.suspend()
        return process

    frozen = asyncio.create_task(asyncio.to_thread(freeze))
    try:
        yield
    finally:
        (await frozen).resume()


async def test_the_header_names_each_state_and_a_tab_waits_only_for_its_own_models(site, http):
    (site.folder / "broken").mkdir()
    for name in ("voice.onnx", "voice.onnx.json"):
        (site.folder / "broken" / name).write_text("{}")
    (file := site.folder / "stack.toml").write_text(STACK)
    gateway, _ = in_parallel(
        lambda: site.gateway("--stack", file, "--api-key", KEY), lambda: site.stand_in("parrot")
    )
    async with playground(gateway.url, viewport=PHONE) as page:
        await unlock(page, KEY)
        header = page.locator("#state")
        await expect(header).to_have_text("1 model running · no worker for reader")
        manager = site.spawn([*OMNIBUS, "worker", file, "--nats", site.nats], "", cwd=site.folder)
        try:
            async with start_held(manager, "reader"):
                await expect(header).to_have_text("2 models running · reader starting · broken failed")
                chat = await panel_of(page, "Chat")
                await chat.get_by_label("Model").select_option("talker")
                await expect(chat.get_by_text("Waiting for reader to start.")).to_be_visible()
                await expect(chat.get_by_role("button", name="Send")).to_be_disabled()
                await screenshot(page, "starting")
                await chat.get_by_label("Speak the answer").uncheck()
                await expect(chat.get_by_role("button", name="Send")).to_be_enabled()

                speak = await panel_of(page, "Speak")
                go = speak.get_by_role("button", name="Speak")
                await expect(go).to_be_disabled()
            await expect(go).to_be_enabled()

            await speak.get_by_label("Model").select_option("broken")
            await expect(speak.get_by_text("broken failed to start.")).to_contain_text("voice.onnx")
            await expect(go).to_be_disabled()
            await screenshot(page, "failed")
            await speak.get_by_label("Model").select_option("reader")

            key = {"Authorization": f"Bearer {KEY}"}
            await http.post(f"{gateway.url}/v1/stack/unload", json={"model": "reader"}, headers=key)
            await expect(header).to_have_text("2 models running · 1 unloaded · broken failed")
            await expect(speak.get_by_text("reader is unloaded, so the next request takes")).to_be_visible()
            async with start_held(manager, "reader"):
                await go.click()
                await expect(header).to_have_text("2 models running · reader loading · broken failed")
                await expect(speak.get_by_text("reader is loading, so a request takes")).to_be_visible()
                await screenshot(page, "loading")
            await expect(speak.get_by_text("Save")).to_be_visible()
            workers = await panel_of(page, "Workers")
            await expect(workers.get_by_role("row", name="broken")).to_contain_text("failed")
            await expect(workers.get_by_role("row")).to_have_count(5)
            await screenshot(page, "states")

            await http.post(f"{gateway.url}/v1/omni/sleep", json={}, headers=key)
            await panel_of(page, "Chat")
            await chat.get_by_label("Speak the answer").check()
            notice = "2 models are unloaded, so the next request takes longer."
            await expect(chat.locator(".hint.waiting")).to_have_text(notice)
        finally:
            manager.signal(signal.SIGTERM)
            await asyncio.to_thread(manager.popen.wait, 60)

        gateway.kill()
        await expect(header).to_have_text("The gateway does not answer")
