"""The commands find a stack's default models on the workers' cards, as HTTP finds them."""

import pytest

from omnibus.protocol.cards import Card, Load, StackInfo
from omnibus.protocol.kinds import CHAT, SPEECH
from tests.support.processes import fork_omnibus, in_parallel, sync_http, wait_until


def card(name, stage="tts", started=0, **stack):
    load = Load(running=0, queued=0, max_jobs=1, max_queue=0)
    fields = {"id": name, "subject": name, "capabilities": {}, "load": load, "stack": StackInfo(**stack)}
    return Card.from_metadata(Card(name=name, stage=stage, started=started, **fields).to_metadata())


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([], None),
        ([card("b"), card("a")], "a"),
        ([card("a"), card("b", models=["down", "c", "b"]), card("c")], "c"),
        ([card("a"), card("ears", "transcriber", defaults={"speech": "down"})], "down"),
        ([card("a", started=9, defaults={"speech": "a"}), card("b", models=["b"])], "b"),
    ],
)
def test_the_default_is_the_named_one_then_the_stacks_first_then_the_first_by_name(cards, expected):
    assert SPEECH.default_model(cards) == expected


def test_a_pipeline_comes_before_a_thinker_and_a_callers_own_stack_before_the_workers():
    cards = [card("a", "thinker", models=["a", "b", "c"]), card("b", "pipeline"), card("c", "pipeline")]
    assert CHAT.default_model(cards) == "b"
    assert CHAT.default_model(cards, StackInfo(models=["c"])) == "c"


@pytest.mark.real_weights
def test_say_follows_the_stack_with_no_gateway_and_agrees_with_one(site, tmp_path):
    stack = tmp_path / "stack.toml"
    stack.write_text('[models.first]\n[models.piper]\n[defaults]\nspeech = "piper"')
    piper, _ = in_parallel(
        lambda: site.worker("piper", "--stack", stack), lambda: site.stand_in("tone", "--name", "first")
    )
    assert "spoken by piper" in fork_omnibus("say", "Hi.", "--nats", site.nats, cwd=tmp_path).stderr
    assert sync_http.post(site.gateway().speech, json={"input": "Hi."}).headers["x-sample-rate"] == "22050"

    # This is what Compose does: the worker's settings come from one stack, and the defaults from another.
    piper.kill()
    wait_until(lambda: "omnibus.run.tts.piper" not in site.subscriptions())
    stack.write_text('[models.first]\n[defaults]\nspeech = "first"')
    site.worker("piper", "--stack", "speech", OMNIBUS_DEFAULTS_FROM=str(stack))
    assert "spoken by first" in fork_omnibus("say", "Hi.", "--nats", site.nats, cwd=tmp_path).stderr
