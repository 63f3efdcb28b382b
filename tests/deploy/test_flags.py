import re

import pytest
import typer.main
from typer.testing import CliRunner

from omnibus.errors import SetupError
from omnibus_deploy.cli.app import _build_app
from omnibus_deploy.cli.flags import parse_length


def test_every_flag_has_a_variable():
    top = typer.main.get_command(_build_app("")).commands
    commands = [*top.values(), *top["voices"].commands.values()]
    flags = [(each.name, flag) for each in commands for flag in each.params if flag.opts[0].startswith("--")]
    assert len(flags) > 30
    named_otherwise = [
        (command, flag.envvar)
        for command, flag in flags
        if flag.envvar != "OMNIBUS_" + flag.opts[0][2:].upper().replace("-", "_")
    ]
    assert named_otherwise == [
        # Wyoming has no keys, so the variable that opens the gateway to a network must not open it too.
        ("wyoming", "OMNIBUS_WYOMING_HOST"),
        ("wyoming", "OMNIBUS_WYOMING_PORT"),
        ("bench", "OMNIBUS_BENCH_API_KEY"),  # The stack's key must reach no other server.
    ]


def list_commands(command, path=()):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from list_commands(each, (*path, name))


def test_no_help_is_cut_off_at_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    app, helps = _build_app(""), {}
    for path, command in list_commands(typer.main.get_command(app)):
        text = helps[path] = CliRunner().invoke(app, [*path, "--help"], prog_name="omnibus").output
        assert max(map(len, text.splitlines())) <= 80, path
        shown = [param for param in command.params if not param.hidden]
        names = [name for param in shown for name in (*param.opts, param.envvar or "") if name[:1] in "-O"]
        assert [name for name in names if name not in text] == [], path
        sentences = [command.help, *(param.help or "" for param in shown)]
        sentences += [each.help.partition("\n")[0] for each in getattr(command, "commands", {}).values()]
        assert [each for each in sentences if "".join(each.split()) not in "".join(text.split())] == [], path
    assert ("voices", "add") in helps
    listed = set(re.findall(r"[\w-]+", helps["serve",].partition("Models:")[2]))
    assert listed >= {"piper", "smollm2", "whisper", "qwen3-tts", "default", "speech", "indextts-2"}


def with_flags(monkeypatch, *arguments):
    """Return the models that `serve` would start, as its workers read them."""
    started = []
    monkeypatch.setattr("omnibus_deploy.cli.serve.serve_stack", lambda stack, *_: started.append(stack))
    monkeypatch.setattr("omnibus_deploy.logs.set_up", lambda *_, **__: None)
    _build_app("serve")(["serve", *arguments], standalone_mode=False)
    keys = {"max_batch", "max_jobs", "max_context"}
    return {
        name: each.model_dump(include=keys, exclude_none=True) for name, each in started[0]().models.items()
    }


def test_each_of_vllms_limits_applies_to_the_models_that_have_it(monkeypatch, caplog):
    limits = "--max-num-seqs", "3", "--max-model-len", "4K"
    assert with_flags(monkeypatch, "default", "qwen3-tts", *limits) == {
        "piper": {"max_jobs": 3},
        "whisper": {"max_batch": 3},
        "smollm2": {"max_batch": 3, "max_context": 4096},
        "qwen3-tts": {"max_batch": 3},
    }
    assert with_flags(monkeypatch, "qwen3-tts", *limits, "--max-jobs", "2") == {
        "qwen3-tts": {"max_batch": 3, "max_context": 4096, "max_jobs": 2}
    }
    assert not caplog.text
    assert with_flags(monkeypatch, "piper", *limits) == {"piper": {"max_jobs": 3}}
    assert "--max-model-len does nothing" in caplog.text
    with pytest.raises(SetupError, match=r"--max-model-len for qwen3-tts: .* 256"):
        with_flags(monkeypatch, "qwen3-tts", "--max-model-len", "100")


def test_vllms_limits_win_over_a_stack_file(monkeypatch, tmp_path):
    (tmp_path / "stack.toml").write_text("[models.smollm2]\nmax_jobs = 2\nmax_batch = 2\nmax_context = 64")
    models = with_flags(monkeypatch, str(tmp_path), "--max-num-seqs", "9", "--max-model-len", "-1")
    assert models == {"smollm2": {"max_batch": 9}}


def test_a_length_is_read_as_vllm_reads_it():
    lengths = {"4096": 4096, "32k": 32_000, "32K": 32_768, "1.001k": 1001, "1M": 2**20, "auto": "auto"}
    assert {text: parse_length(text) for text in lengths} == lengths
    for text in ("0", "-2", "1.5K", "1.5", "32kb", ""):
        with pytest.raises(typer.BadParameter, match="Write it as"):
            parse_length(text)
