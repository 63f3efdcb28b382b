"""`omnibus check`: a speech model speaks, and a transcriber listens. It needs no running stack."""

import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any

import jiwer
import typer
import uvloop

from omnibus import Client, Text
from omnibus.audio import record
from omnibus.errors import OmnibusError, SetupError, format_list
from omnibus.protocol.kinds import SPEECH, TRANSCRIPTION, Kind
from omnibus.transport.stream import prepend_frames
from omnibus_deploy.cli import flags
from omnibus_deploy.stack.config import Stack
from omnibus_services.registry import Family
from omnibus_services.runtime.service import Service
from omnibus_services.spec import ModelSpec

SENTENCES = [
    "The morning train leaves the station before the sun is up.",
    "Please bring a warm coat, because the evening will be cold.",
    "She opened the window and listened to the rain in the garden.",
    "Would you like some more coffee before we start the meeting?",
]
_SAMPLE_TEXT = "This is my voice. I hope that you can hear every word of it."
_DESCRIPTION = "A calm, clear voice."
_WORST_ERROR_RATE = 0.2  # a working model is far below this, and a broken one near 1
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")


@dataclass(frozen=True)
class _Said:
    wav: bytes
    seconds: float
    first_audio: float
    took: float
    cut: bool


def check(
    model: Annotated[str, typer.Argument(help="A speech model, as `serve` takes it; or a stack with one.")],
    text: Annotated[
        list[str] | None, flags.flag("text", "A sentence to say in place of four English ones; or several.")
    ] = None,
    voice: flags.Voice = None,
    instructions: Annotated[str | None, flags.flag("instructions", "How to speak.")] = None,
    ref_audio: Annotated[
        Path | None, flags.flag("ref-audio", "A recording to clone.", exists=True, dir_okay=False)
    ] = None,
    ref_text: Annotated[str | None, flags.flag("ref-text", "What the recording says.")] = None,
    seed: flags.Seed = 0,
    transcriber: Annotated[
        str, flags.flag("transcriber", "Who listens: a model, or a stack with one.", metavar="WHAT")
    ] = "default",
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    enforce_eager: flags.EnforceEager = None,
) -> None:
    """Have a model speak here, listen to it, and print its word error rate and its speed."""
    texts = text or SENTENCES
    if not all(map(_words, texts)):
        raise SetupError("Each --text needs a word to listen for.")
    speaker = _only(SPEECH, model, device=device, dtype=dtype, enforce_eager=enforce_eager)
    listener = _only(TRANSCRIPTION, transcriber)
    for family, spec in (speaker, listener):
        family.fetch(spec)
    fields: dict[str, Any] = {
        "voice": voice,
        "instructions": instructions,
        "ref_text": ref_text,
        "seed": seed,
    }
    if ref_audio:
        fields |= {"ref_audio": ref_audio.read_bytes(), "x_vector_only_mode": not ref_text}
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for the thread that loads
    said = uvloop.run(_speak_all(_loaded(*speaker), texts, fields))
    heard = uvloop.run(_hear_all(_loaded(*listener), said))
    if not _report(texts, said, heard):
        advice = "Download it again." if dtype == "float32" else "Try --dtype float32."
        raise SetupError(f"The check failed: this is not what a working model says. {advice}")


def word_error_rate(said: list[str], heard: list[str]) -> float:
    """Case and punctuation do not count. Chinese and Japanese are counted by the character."""
    return float(jiwer.wer(list(map(_words, said)), list(map(_words, heard))))


def _words(text: str) -> str:
    return " ".join(_WORD.findall(re.sub("['’]", "", text.casefold())))


def _only(kind: Kind, what: str, **settings: Any) -> tuple[Family, ModelSpec]:
    stack = Stack.of([what])
    stack.override(settings)
    models = [entry.resolve(name) for name, entry in stack.models.items()]
    fitting = [(family, spec) for family, spec in models if family.stages[0] in kind.stages]
    if len(fitting) != 1:
        raise SetupError(f"Name one {kind.name} model. {what} is or holds {len(fitting)}.")
    return fitting[0]


def _loaded(family: Family, spec: ModelSpec) -> Service:
    return family.load(spec, Client())


async def _speak_all(stage: Service, texts: list[str], fields: dict[str, Any]) -> list[_Said]:
    able = stage.capabilities
    if "ref_audio" not in fields:
        if not (able["supported_speakers"] or able["precomputed_speakers"]):  # it only clones
            sample = await _speak(_loaded(*_only(SPEECH, "default")), {"input": _SAMPLE_TEXT})
            fields |= {"ref_audio": sample.wav, "ref_text": _SAMPLE_TEXT}
        elif able["instructions"] and not (fields["instructions"] or fields["voice"]):
            fields["instructions"] = _DESCRIPTION  # some do not speak without
    try:
        return [await _speak(stage, fields | {"input": text}) for text in texts]
    except OmnibusError as error:
        if error.code != "broker_unavailable":  # which is where it looked for an upload of that name
            raise
        names = format_list([*able["supported_speakers"], *able["precomputed_speakers"]]) or "it has none"
        raise SetupError(
            f"--voice takes one of the model's own ({names}). To clone, use --ref-audio."
        ) from None


async def _speak(stage: Service, fields: dict[str, Any]) -> _Said:
    started = time.perf_counter()
    frames = await stage.accept(fields, None)
    first = await anext(frames)
    first_audio = time.perf_counter() - started
    async with record(prepend_frames(first, frames), "wav") as recording:
        end, took = recording.end, time.perf_counter() - started
        seconds, cut = end.usage.audio_seconds or 0, end.finish_reason == "length"
        return _Said(recording.file.read(), seconds, first_audio, took, cut)


async def _hear_all(stage: Service, said: list[_Said]) -> list[str]:
    heard = []
    for speech in said:
        frames = await stage.accept({"file": speech.wav}, None)
        heard.append("".join([frame.text async for frame in frames if isinstance(frame, Text)]).strip())
    return heard


def _report(texts: list[str], said: list[_Said], heard: list[str]) -> bool:
    """Whether it passed."""
    for text, speech, transcript in zip(texts, said, heard, strict=True):
        typer.echo(f"Said:  {text}\nHeard: {transcript}{' (cut: it did not stop)' if speech.cut else ''}\n")
    rate, wait = word_error_rate(texts, heard), median_low(speech.first_audio for speech in said)
    pace = sum(speech.seconds for speech in said) / sum(speech.took for speech in said)
    typer.echo(f"Word error rate: {rate:.1%}")
    typer.echo(f"First audio: {1000 * wait:,.0f} ms (median)")
    typer.echo(f"Speed: {pace:.2f} x real time, one request at a time")
    return rate <= _WORST_ERROR_RATE and not any(speech.cut for speech in said)
