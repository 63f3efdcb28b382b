"""Sends the examples of a gateway's OpenAPI document, over HTTP or from the page at /docs."""

import re

from playwright.async_api import expect

from tests.support.processes import sync_http

SOUNDS, IMAGES = "/v1/audio/generate", "/v1/images/generations"


def list_operations(url):
    paths = sync_http.get(f"{url}/docs/openapi.json").json()["paths"]
    return [(method, path, operation) for path in paths for method, operation in paths[path].items()]


def list_examples(path, operation, recording):
    """Yield each example's title, its path, and the arguments of its request."""
    path = path.format(**{each["name"]: each.get("example") for each in operation.get("parameters", ())})
    match operation.get("requestBody", {}).get("content"):
        case {"application/json": body}:
            for title, example in body["examples"].items():
                yield title, path, {"json": example["value"]}
        case {"multipart/form-data": {"schema": {"properties": fields}}}:
            texts = {name: field["examples"][0] for name, field in fields.items() if "examples" in field}
            files = {name: recording for name, field in fields.items() if field.get("format") == "binary"}
            yield "", path, {"data": texts, "files": files}
        case _:
            yield "", path, {}


def send_examples(url, is_wanted, recording=None):
    """Send the examples of the wanted paths in order, and return the replies. None may fail, even in part."""
    replies = {}
    for method, template, operation in list_operations(url):
        for title, path, arguments in list_examples(template, operation, recording):
            if is_wanted(template):
                reply = replies[method, template, title] = sync_http.request(method, url + path, **arguments)
                assert reply.status_code == 200, (method, path, title, reply.text)
                assert not re.search(rb'"error": ?[{"]', reply.content), (method, path, title, reply.text)
    assert replies
    return replies


async def open_route(page, method, path):
    route = page.locator(f".opblock-{method}").filter(has=page.locator(f'[data-path="{path}"]'))
    await route.locator(".opblock-summary-control").click()
    await expect(route.get_by_role("button", name="Execute")).to_be_visible()
    return route


def field(route, name):
    return route.locator(f'[data-property-name="{name}"]').locator("input:not([type=checkbox]), select")


async def execute(route, status=200):
    """Press Execute, and return the part of the page that shows the reply."""
    if await (clear := route.locator(".btn-clear")).count():
        await clear.click()
    await route.get_by_role("button", name="Execute").click()
    reply = route.locator(".live-responses-table .response")
    await expect(reply).to_be_visible()
    assert (await reply.locator(".response-col_status").inner_text()) == str(status), await reply.inner_text()
    return reply
