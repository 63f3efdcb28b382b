import pytest
import typer.main

from omnibus_deploy.cli import app
from tests.support.processes import free_port, run_omnibus
from tests.support.sound import read_wav


def test_say_writes_the_format_of_the_suffix(shared_site, tmp_path):
    for name in ("a.wav", "a.pcm", "a.FLAC"):
        flags = ["-o", name, "--seed", 1, "--sample-rate", 8000]
        assert (
            run_omnibus("say", "Hello there.", *flags, cwd=tmp_path, OMNIBUS_NATS=shared_site.nats).returncode
            == 0
        )
    wav = (tmp_path / "a.wav").read_bytes()
    samples, rate = read_wav(wav)
    assert (rate, samples.max() > 0.1) == (8000, True)
    assert wav[44:] == (tmp_path / "a.pcm").read_bytes()
    assert (read_wav((tmp_path / "a.FLAC").read_bytes())[0] == samples).all()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["a fail", "--model", "tone"], "The model failed"),
        (["a", "--model", "other"], "piper, tone"),
        (["a", "--speed", "9"], "speed"),
        (["caf\udce9"], "input"),
        (["a", "-o", "a.aiff"], "pcm, wav"),
        (["a", "-o", "nowhere/a.wav"], "no folder"),
    ],
)
def test_a_failed_say_is_one_line_and_spoils_no_file(shared_site, tmp_path, arguments, says):
    (tmp_path / "speech.wav").write_text("precious")
    result = run_omnibus("say", *arguments, "--nats", shared_site.nats, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), says in result.stderr) == (1, 1, True), (
        result.stderr
    )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("speech.wav", "precious")]


@pytest.mark.parametrize("command", [["status"], ["say", "Hello."]])
def test_with_no_stack_one_line_says_how_to_start_one(site, command):
    for url in (site.nats, f"nats://127.0.0.1:{free_port()}"):
        result = run_omnibus(*command, "--nats", url)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert "omnibus serve" in result.stderr


def test_every_flag_has_a_variable():
    commands = typer.main.get_command(app).commands.values()
    flags = [flag for command in commands for flag in command.params if flag.opts[0].startswith("--")]
    assert len(flags) > 30
    for flag in flags:
        assert flag.envvar == "OMNIBUS_" + flag.opts[0][2:].upper().replace("-", "_")
