"""Other sites' pages cannot use a gateway that the browser can reach."""

import json

import pytest
import websockets
import websockets.sync.client
from playwright.async_api import async_playwright

from tests.support.processes import Site, in_parallel, sync_http
from tests.support.tools import require_tool

KEY = {"Authorization": "Bearer sesame"}
SOCKETS = ["/v1/realtime", "/v1/audio/speech/stream"]
ALLOWED = "https://app.example,https://*.team.example/,chrome-extension://abcdef"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("origins")) as site:
        site.plain, site.listed, site.keyed, _ = in_parallel(
            site.gateway,
            lambda: site.gateway(
                "--allowed-origins", ALLOWED, OMNIBUS_ALLOWED_HOSTS="Speech.example,*.gpu.example"
            ),
            lambda: site.gateway("--api-key", "sesame"),
            lambda: site.stand_in("tone"),
        )
        yield site


def speak(gateway, headers):
    return sync_http.post(gateway.speech, json={"model": "tone", "input": "a"}, headers=headers)


def test_every_route_refuses_another_origin(stack):
    url, page = stack.plain.url, {"Origin": "https://other.example"}
    paths = sync_http.get(f"{url}/docs/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in (*methods, "OPTIONS")]
    routes += [("GET", path) for path in ("/", "/page/main.js", "/docs", "/docs/openapi.json", "/none")]
    assert {sync_http.request(method, url + path, headers=page).status_code for method, path in routes} == {
        403
    }
    error = speak(stack.keyed, page | KEY).json()["error"]
    assert error["code"] == "forbidden"
    assert "--allowed-origins" in error["message"]


def test_only_the_gateways_own_origin_and_the_listed_ones_may_call(stack):
    url = stack.listed.url
    for status, origins in {
        200: [url, "https://app.example", "https://a.team.example", "chrome-extension://abcdef"],
        403: [
            "null",
            "file://",
            "http://127.0.0.1",
            f"{url}0",
            "http://app.example",
            "https://app.example.org",
        ],
    }.items():
        for origin in origins:
            assert speak(stack.listed, {"Origin": origin}).status_code == status, origin
    assert speak(stack.plain, {"Origin": "null"}).status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "speech.example"}, 200),
        ({"Host": "speech.example:443"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),  # This proxy has replaced `Host`.
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "speech.example:8443"}, 403),
    ],
)
def test_the_playground_works_behind_a_proxy_that_adds_tls(stack, headers, status):
    assert speak(stack.keyed, KEY | {"Origin": "https://speech.example"} | headers).status_code == status


def test_with_no_key_a_public_name_must_be_listed(stack):
    private = [
        "10.0.0.5:8000",
        "[::1]:8000",
        "LocalHost",
        "gateway:8000",
        "mac.local.",
        "host.docker.internal",
    ]
    listed = ["speech.example", "SPEECH.example.:8443", "a.gpu.example"]
    others = ["other.example", "127.0.0.1.other.example", "a.local.example", "xspeech.example", "a@localhost"]
    for gateway, passing in ((stack.plain, private), (stack.listed, private + listed)):
        # A page that has pointed its own name at the gateway is of the same origin.
        statuses = {
            host: speak(gateway, {"Host": host, "Origin": f"http://{host}"}).status_code
            for host in private + listed + others
        }
        assert statuses == {host: 200 if host in passing else 403 for host in statuses}
    assert "--allowed-hosts" in sync_http.get(stack.plain.url, headers={"Host": "other.example"}).text
    assert speak(stack.keyed, KEY | {"Host": "other.example"}).status_code == 200


@pytest.mark.parametrize("path", SOCKETS)
def test_a_socket_is_checked_too(stack, path):
    url = stack.listed.url.replace("http", "ws") + path
    for origin in ("https://other.example", "null"):
        with pytest.raises(websockets.InvalidStatus, match="403") as refused:
            websockets.sync.client.connect(url, origin=origin)
        assert json.loads(refused.value.response.body)["error"]["code"] == "forbidden"
    # The library websocket-client sends the gateway's own origin, and websockets sends none.
    for origin in (None, stack.listed.url, "https://app.example"):
        with websockets.sync.client.connect(url, origin=origin) as socket:
            assert socket.response.status_code == 101


async def test_a_browser_on_another_origin_can_neither_post_a_form_nor_open_a_socket(stack):
    attempt = """async (url) => {
        const form = new FormData();
        form.set("name", "ann");
        await fetch(url + "/v1/audio/voices", {method: "POST", mode: "no-cors", body: form});
        const socket = new WebSocket(url.replace("http", "ws") + "/v1/realtime");
        return new Promise((done) => { socket.onopen = socket.onerror = (event) => done(event.type); });
    }"""
    (chromium,) = require_tool("Chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        page = await browser.new_page()
        await page.goto(f"{stack.listed.url}/health")
        for url, refused in ((stack.plain.url, True), (stack.listed.url, False)):
            async with page.expect_response("**/voices") as posted:
                event = await page.evaluate(attempt, url)
            assert ((await posted.value).status == 403, event == "error") == (refused, refused)
        await browser.close()


@pytest.mark.slow
def test_serve_passes_the_allowed_hosts_on(site):
    url = site.serve("voices", "--allowed-hosts", "speech.example").url
    replies = [sync_http.get(url, headers={"Host": host}) for host in ("speech.example", "other.example")]
    assert [reply.status_code for reply in replies] == [200, 403]
