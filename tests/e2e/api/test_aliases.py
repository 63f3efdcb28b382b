"""A name that the stack has or a worker serves is never an alias."""

import pytest

from tests.support.processes import in_parallel, sync_http, wait_until

STACK = """
[models.usual]
[models.GPT-oss-120b]
[models.shadowed]
[defaults]
chat = "usual"
[aliases.models]
shadowed = "usual"
nickname = "usual"
"""


@pytest.fixture
def answer(site):
    (site.folder / "stack.toml").write_text(STACK)
    gateway, _ = in_parallel(
        lambda: site.gateway("--stack", site.folder / "stack.toml"),
        lambda: site.stand_in("parrot", "--name", "usual"),
    )

    def answer(model):
        """Return the model that answered, or else the status."""
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
        reply = sync_http.post(f"{gateway.url}/v1/chat/completions", json=body)
        return reply.json().get("model", reply.status_code)

    return answer


def test_a_model_of_the_stack_that_is_down_is_a_503(answer):
    names = ["gpt-oss-120b", "shadowed", "nickname", "gpt-4o"]
    assert [answer(name) for name in names] == [503, 503, "usual", "usual"]


@pytest.mark.parametrize("name", ["gpt-oss-20b", "nickname"])
def test_a_worker_takes_its_name_as_it_joins_and_keeps_it_when_it_dies(site, answer, name):
    assert answer(name) == "usual"
    worker = site.stand_in("parrot", "--name", name)
    assert answer(name) == name
    worker.kill()
    wait_until(lambda: f"omnibus.run.thinker.{name}" not in site.subscriptions())
    assert [answer(name), answer(name)] == [503, 503]


def test_a_worker_that_was_there_before_the_gateway_keeps_its_name(site, request):
    site.stand_in("parrot", "--name", "gpt-oss-20b")
    assert request.getfixturevalue("answer")("gpt-oss-20b") == "gpt-oss-20b"
