import pytest

from tests.support.processes import fork_omnibus, free_port, run_omnibus
from tests.support.sound import read_wav


def test_say_writes_the_format_of_the_suffix(shared_site, tmp_path):
    for name in ("a.wav", "a.pcm", "a.FLAC"):
        flags = ["-o", name, "--seed", 1, "--sample-rate", 8000]
        result = run_omnibus("say", "Hello there.", *flags, cwd=tmp_path, OMNIBUS_NATS=shared_site.nats)
        assert result.returncode == 0, result.stderr
    wav = (tmp_path / "a.wav").read_bytes()
    samples, rate = read_wav(wav)
    assert rate == 8000
    assert samples.max() > 0.1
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
        (["a", "--subtitles", "a.txt"], "srt, vtt"),
        (["a", "--subtitles", "-"], ".srt or .vtt"),
        (["a", "--subtitles", "nowhere/a.srt"], "no folder"),
        (["a fail", "--model", "tone", "--subtitles", "a.srt"], "The model failed"),
    ],
)
def test_a_failed_say_is_one_line_and_spoils_no_file(shared_site, tmp_path, arguments, says):
    (tmp_path / "speech.wav").write_text("precious")
    result = fork_omnibus("say", *arguments, "--nats", shared_site.nats, cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    assert says in result.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("speech.wav", "precious")]


def test_say_keeps_a_speech_that_was_cut_and_says_so(shared_site, tmp_path):
    result = fork_omnibus("say", "a runaway", "--model", "tone", "--nats", shared_site.nats, cwd=tmp_path)
    assert result.returncode == 1
    assert "was cut" in result.stderr
    assert len(read_wav((tmp_path / "speech.wav").read_bytes())[0]) == 8000


@pytest.mark.parametrize("command", [["status"], ["say", "Hello."], ["chat", "Hello."]])
def test_with_no_stack_one_line_says_how_to_start_one(site, command):
    for url in (site.nats, f"nats://127.0.0.1:{free_port()}"):
        result = fork_omnibus(*command, "--nats", url)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert "omnibus serve" in result.stderr


def test_say_speaks_every_word_of_a_book_beyond_the_input_limit(shared_site, tmp_path):
    line = (
        "Antidisestablishmentarianism " * 2
        + "is hard-wrapped-onto-the-next-line-of-this-book-of-ours\r\nhere. "
    )
    (tmp_path / "book.txt").write_text(line * 1000)
    assert len(line * 1000) > 100_000
    flags = ["--file", "book.txt", "--model", "tone", "-o", "book.pcm", "--nats", shared_site.nats]
    result = fork_omnibus("say", *flags, cwd=tmp_path)
    assert "left" in result.stderr
    assert (tmp_path / "book.pcm").stat().st_size == 5000 * 8000
