import pytest

from omnibus.errors import SetupError
from omnibus.protocol.kinds import KINDS
from omnibus_deploy.cli.gateway import load_routing
from omnibus_deploy.stack.config import Stack


def resolve_models(path):
    stack = Stack.from_sources([str(path)])
    stack.check_names()
    return [entry.resolve(name)[1] for name, entry in stack.models.items()]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[model.piper]", "Did you mean 'models'"),
        ("[models.piper]\nreplica = 2", "Did you mean 'replicas'"),
        ("[models.piper]\nvoice = 'x'", "Did you mean 'voices'"),
        ("[models.mine]\nsorce = 'piper'", "Did you mean 'source'"),
        ("[models.piper]\nreplicas = 0", "replicas: Input should be greater"),
        ("[models.piper]\nvoices = 'x'", "voices: Input should be a valid list"),
        ("[models.piper]\ndevice = ['cpu', 'cpu']", "device lists 2, but replicas is 1"),
        ("[models.piper]\n[defaults]\nspeach = 'piper'", "Did you mean 'speech'"),
        ("[models.piper]\n[defaults]\nspeech = 'other'", "'other' is not in the stack"),
        ("[models.piper]\n[aliases.voice]", "Did you mean 'voices'"),
        ("[models.'a.b']\n[models.'A/B']", "would share a subject"),
        ("[models.piper", "line 1|end of document"),
        ("[models.voices]", "the voices service"),
        ("[models.smollm2]\n[pipelines.a]\nthinker = 'smollm2'\ntss = 'x'", "Did you mean 'tts'"),
        ("[models.piper]\n[pipelines.a]\ntts = 'piper'", "thinker: Field required"),
        (
            "[models.piper]\n[pipelines.a]\nthinker = 'piper'",
            "'piper' is no thinker of the stack, which has: none",
        ),
        ("[models.smollm2]\n[pipelines.smollm2]\nthinker = 'smollm2'", "Rename one"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, says):
    (tmp_path / "stack.toml").write_text(text)
    with pytest.raises(SetupError, match=says):
        resolve_models(tmp_path / "stack.toml")


def test_a_file_from_notepad_with_a_folder_beside_it(tmp_path):
    (tmp_path / "my voices").mkdir()
    (tmp_path / "my voices" / "a.onnx.json").touch()
    text = '[models."Zoë"]\r\nsource = "my voices"\r\nvoices = ["a"]\r\n'
    (tmp_path / "stack.toml").write_bytes(text.encode("utf-8-sig"))
    (spec,) = resolve_models(tmp_path / "stack.toml")
    assert (spec.name, spec.source, spec.options) == ("Zoë", str(tmp_path / "my voices"), {"voices": ["a"]})


def test_the_stack_that_serve_hands_its_children_reads_back_the_same(tmp_path):
    stack = Stack.from_sources(["speech"])
    stack.override({"max_jobs": 3, "device": None})
    stack.rename_only_model("reader")
    stack.write(tmp_path / "out.toml")
    back = Stack.from_sources([str(tmp_path / "out.toml")])
    assert back.model_dump() == stack.model_dump()
    assert (back.defaults["speech"], back.models["reader"].max_jobs) == ("reader", 3)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_each_kind_has_a_default_in_the_shipped_stack_that_its_error_names(kind):
    stack = Stack.load(kind.stack)
    stack.check_names()
    assert stack.defaults[kind.name] in stack.workers


def test_another_thinker_takes_the_place_of_the_default_one(tmp_path):
    stack = Stack.from_sources(["default"])
    stack.swap_thinker("http://127.0.0.1:8080/v1")
    stack.write(tmp_path / "out.toml")
    back = Stack.from_sources([str(tmp_path / "out.toml")])
    back.check_names()
    assert list(back.models) == ["piper", "whisper", "http://127.0.0.1:8080/v1"]
    assert back.pipelines["assistant"].thinker == "http://127.0.0.1:8080/v1"


EARS = "[models.reader-de]\nsource = 'piper'\n[models.ears]\nsource = 'openai/whisper-small'\n"


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("[aliases.models]\ntts-1 = 'raeder-de'", "reader-de"),
        ("[aliases.models]\nwhisper-1 = 'whisper-small'", "ears"),
        ("[aliases.models]\nfirst = 'ears'\nsecond = 'first'", "ears"),
        ("[defaults]\ntranscription = 'Ears'", "ears"),
        ("[models.smollm2]\n[pipelines.a]\nthinker = 'smolm2'", "smollm2"),
        ("[models.whisper-tiny]", "openai/whisper-tiny"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(tmp_path, text, meant):
    (tmp_path / "stack.toml").write_text(EARS + text)
    with pytest.raises(SetupError, match=f"Did you mean '{meant}'"):
        resolve_models(tmp_path / "stack.toml")


def test_an_alias_with_a_dot_is_told_to_take_quotes(tmp_path):
    (tmp_path / "stack.toml").write_text(f"{EARS}[aliases.models]\ngpt-4.1 = 'ears'")
    with pytest.raises(SetupError, match=r"\[aliases\.models\]: gpt-4: Write both sides in quotes"):
        resolve_models(tmp_path / "stack.toml")


@pytest.mark.parametrize("table", ["[aliases.models]\ntts-1", "[defaults]\nspeech"])
def test_a_gateway_stops_for_a_typo_but_not_for_a_model_that_runs_elsewhere(tmp_path, caplog, table):
    def route_to(name, more=""):
        (tmp_path / "stack.toml").write_text(f"{EARS}[models.kokoros]\n{more}\n{table} = '{name}'")
        caplog.clear()
        load_routing(str(tmp_path / "stack.toml"))
        return caplog.text

    for typo in ("raeder-de", "readr-de", "Readers_de"):
        with pytest.raises(SetupError, match="Did you mean 'reader-de'"):
            route_to(typo)
    for elsewhere in ("kokoro", "reader-da", "reader-de-2", "ears2", "openai/whisper-small"):
        assert "unless a worker elsewhere" in route_to(elsewhere)
    assert route_to("Reader-DE") == route_to("leader-de", '[models."leader-de"]') == ""


def test_a_folder_is_its_stack_file_or_else_its_checkpoint(tmp_path):
    assert [entry.source for entry in Stack.load(str(tmp_path)).models.values()] == [str(tmp_path)]
    (tmp_path / "stack.toml").write_text(EARS)
    assert list(Stack.load(str(tmp_path)).models) == ["reader-de", "ears"]
