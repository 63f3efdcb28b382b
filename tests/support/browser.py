"""The playground in headless Chromium, with a microphone that plays a file."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import async_playwright, expect

from tests.support.tools import require_tool

_FLAGS = [
    "--disable-background-networking",
    "--use-fake-ui-for-media-stream",
    "--use-fake-device-for-media-stream",
]
# This script records the duration of each chunk that the page queues and of each that has ended, how many
# it stopped, its audio contexts, the microphones that it opened, and the subprotocols of its last socket.
# While `permission` is a pending promise, the user has not yet allowed the microphone.
_RECORD = """
Object.assign(window, { played: [], ended: [], stopped: 0, contexts: [], microphones: [] });
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (at) {
  played.push(this.buffer.duration);
  this.addEventListener("ended", () => ended.push(this.buffer.duration));
  start.call(this, at);
};
AudioBufferSourceNode.prototype.stop = function () {
  stopped++;
  stop.call(this);
};
const { getUserMedia } = MediaDevices.prototype;
MediaDevices.prototype.getUserMedia = async function (constraints) {
  await window.permission;
  microphones.push(await getUserMedia.call(this, constraints));
  return microphones.at(-1);
};
window.AudioContext = class extends AudioContext {
  constructor(options) {
    contexts.push(super(options));
  }
};
window.WebSocket = class extends WebSocket {
  constructor(url, protocols) {
    super(url, (window.protocols = protocols));
  }
};
"""
PHONE = {"width": 360, "height": 640}
expect.set_options(timeout=90_000)


@asynccontextmanager
async def open_window(microphone=None, **settings):
    """Yield a browser's context. A tab in it costs much less than another window."""
    (chromium,) = require_tool("Chromium")
    flags = [*_FLAGS, *([f"--use-file-for-fake-audio-capture={microphone}%noloop"] if microphone else [])]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        yield await browser.new_context(**{"viewport": {"width": 880, "height": 620}} | settings)
        await browser.close()


@asynccontextmanager
async def open_tab(window, url, path=""):
    """Open the page. Fail on an error in it, or on a request to any other address."""
    faults = []
    async with await window.new_page() as page:
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda to: to.url.startswith((url, "blob:", "data:")) or faults.append(to.url))
        await page.add_init_script(_RECORD)
        await page.goto(url + path)
        yield page
    assert faults == []


@asynccontextmanager
async def playground(url, microphone=None, path="", **settings):
    """Open the page in a browser of its own."""
    async with open_window(microphone, **settings) as window, open_tab(window, url, path) as page:
        yield page


async def unlock(page, key):
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


async def tabs_of(page):
    await expect(page.get_by_role("tab", name="Workers")).to_be_visible()
    return await page.get_by_role("tab").all_inner_texts()


async def panel_of(page, name):
    await page.get_by_role("tab", name=name).click()
    return page.get_by_role("tabpanel", name=name)


async def saved_by(link):
    """Click a link, and return the bytes of the file that it saves."""
    async with link.page.expect_download() as saving:
        await link.click()
    return (await (await saving.value).path()).read_bytes()


async def seed_requests(page, *routes):
    """Add a seed to the page's JSON requests to these routes, since the page has no field for one."""

    async def add_seed(route):
        await route.continue_(post_data=route.request.post_data_json | {"seed": 1})

    for path in routes:
        await page.route(f"**{path}", add_seed)


async def screenshot(page, name):
    """Save a screenshot into the folder that SCREENSHOTS names, if it is set."""
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
