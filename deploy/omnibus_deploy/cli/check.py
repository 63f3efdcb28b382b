"""`omnibus check` transcribes a speech model's output and scores it. It needs no running stack."""

import logging
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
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
from omnibus_services.spec import ModelSpec, describe_error

SENTENCES = [
    "The morning train leaves the station before the sun is up.",
    "Please bring a warm coat, because the evening will be cold.",
    "She opened the window and listened to the rain in the garden.",
    "Would you like some more coffee before we start the meeting?",
]
_REFERENCE_TEXT = "This is my voice. I hope that you can hear every word of it."
_DESCRIPTION = "A calm, clear voice."
_MAX_WORD_ERROR_RATE = 0.2  # A working model is far below this, and a broken one is near 1.
_TIMED_CROWDS, _TIMED_FRAMES = (1, 64), 25
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")


@dataclass(frozen=True)
class _Synthesis:
    wav: bytes
    seconds: float
    first_audio: float
    elapsed: float
    truncated: bool


def check(
    model: Annotated[str, typer.Argument(help="A speech model, as `serve` takes it; or a stack with one.")],
    text: Annotated[
        list[str] | None, flags.flag("text", "A sentence to say in place of four English ones; or several.")
    ] = None,
    voice: flags.VoiceFlag = None,
    instructions: Annotated[str | None, flags.flag("instructions", "How to speak.")] = None,
    ref_audio: Annotated[
        Path | None, flags.flag("ref-audio", "A recording to clone.", exists=True, dir_okay=False)
    ] = None,
    ref_text: Annotated[str | None, flags.flag("ref-text", "What the recording says.")] = None,
    seed: flags.SeedFlag = 0,
    transcriber: Annotated[
        str, flags.flag("transcriber", "Who listens: a model, or a stack with one.", metavar="WHAT")
    ] = "default",
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    enforce_eager: flags.EnforceEager = None,
    kernels: flags.Kernels = None,
) -> None:
    """Have a model speak here, listen to it, and print its word error rate and its speed."""
    texts = text or SENTENCES
    if not all(map(_normalize_words, texts)):
        raise SetupError("Each --text needs a word to listen for.")
    tts_model = _resolve_only_model(
        SPEECH, model, device=device, dtype=dtype, enforce_eager=enforce_eager, kernels=kernels
    )
    asr_model = _resolve_only_model(TRANSCRIPTION, transcriber, device="cpu" if device == "cpu" else None)
    for family, spec in (tts_model, asr_model):
        family.fetch(spec)
    fields: dict[str, Any] = {
        "voice": voice,
        "instructions": instructions,
        "ref_text": ref_text,
        "seed": seed,
    }
    if ref_audio:
        fields |= {"ref_audio": ref_audio.read_bytes(), "x_vector_only_mode": not ref_text}
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Otherwise Ctrl-C would wait for the loader thread.
    tts_family, tts_spec = tts_model
    with _explain_failure(tts_spec.name):
        for line in _diagnostics().describe_machine(tts_spec) if tts_family.torch else ():
            typer.echo(line)
        syntheses = uvloop.run(_synthesize_all(_load_stage(*tts_model), texts, fields))
    with _explain_failure(asr_model[1].name):
        transcripts = uvloop.run(_transcribe_all(_load_stage(*asr_model), syntheses))
    passed = _print_report(texts, syntheses, transcripts)
    if tts_family.torch and _diagnostics().open_device(tts_spec).type == "cuda":
        with _explain_failure(tts_spec.name):
            _print_pass_times(tts_family, tts_spec, fields)
    if not passed:
        advice = "Download it again." if dtype == "float32" else "Try --dtype float32."
        raise SetupError(f"The check failed: this is not what a working model says. {advice}")


def word_error_rate(references: list[str], hypotheses: list[str]) -> float:
    """Case and punctuation do not count. Chinese and Japanese are counted by the character."""
    return float(jiwer.wer(list(map(_normalize_words, references)), list(map(_normalize_words, hypotheses))))


def _normalize_words(text: str) -> str:
    return " ".join(_WORD.findall(re.sub("['’]", "", text.casefold())))


def _resolve_only_model(kind: Kind, source: str, **settings: Any) -> tuple[Family, ModelSpec]:
    stack = Stack.from_sources([source])
    stack.override(settings)
    models = [entry.resolve(name) for name, entry in stack.models.items()]
    matching = [(family, spec) for family, spec in models if family.stages[0] in kind.stages]
    if any(family.makes_sounds for family, _ in matching):
        raise SetupError(f"{source} makes sounds, in which there are no words to check. Name a speech model.")
    if len(matching) != 1:
        raise SetupError(f"Name one {kind.name} model. {source} is or holds {len(matching)}.")
    return matching[0]


@contextmanager
def _explain_failure(name: str) -> Iterator[None]:
    """A checkpoint may pass its warm-up and still be broken, and here no worker catches what it raises."""
    engine_log = logging.getLogger("omnibus_services.engine")
    engine_log.setLevel(logging.WARNING)  # The report names the device, and a failure is then one line.
    try:
        yield
    except (SetupError, OmnibusError):
        raise
    except Exception as error:
        raise SetupError(f"{name} loads, but fails a request ({describe_error(error)}).") from None
    finally:
        engine_log.setLevel(logging.NOTSET)


def _diagnostics() -> Any:
    """Import it only for a model that needs torch, as the registry does with adapters."""
    return import_module("omnibus_services.engine.diagnostics")


def _load_stage(family: Family, spec: ModelSpec) -> Service:
    return family.load(spec, Client())


def _print_pass_times(family: Family, spec: ModelSpec, fields: dict[str, Any]) -> None:
    def request(number: int) -> dict[str, Any]:
        return fields | {"input": f"{number}. {SENTENCES[0]}", "max_new_tokens": _TIMED_FRAMES}

    typer.echo("\nLoading the model twice more, to time its passes with and without the kernels.\n")
    for line in _diagnostics().time_passes(partial(_load_stage, family), spec, request, _TIMED_CROWDS):
        typer.echo(line)


async def _synthesize_all(stage: Service, texts: list[str], fields: dict[str, Any]) -> list[_Synthesis]:
    """This adds to `fields` what the model needs in order to speak."""
    capabilities = stage.capabilities
    own_voices = [*capabilities["supported_speakers"], *capabilities["precomputed_speakers"]]
    if "ref_audio" not in fields:
        if not own_voices:  # The model can only clone.
            reference = await _synthesize(
                _load_stage(*_resolve_only_model(SPEECH, "default")), {"input": _REFERENCE_TEXT}
            )
            fields |= {"ref_audio": reference.wav, "ref_text": _REFERENCE_TEXT}
        elif capabilities["instructions"] and not (fields["instructions"] or fields["voice"]):
            fields["instructions"] = _DESCRIPTION  # Some models do not speak without instructions.
    try:
        return [await _synthesize(stage, fields | {"input": text}) for text in texts]
    except OmnibusError as error:
        if error.code != "broker_unavailable":  # An unknown voice is looked up among the broker's uploads.
            raise
        names = format_list(own_voices) or "it has none"
        raise SetupError(
            f"--voice takes one of the model's own ({names}). To clone, use --ref-audio."
        ) from None


async def _synthesize(stage: Service, fields: dict[str, Any]) -> _Synthesis:
    started = time.perf_counter()
    frames = await stage.accept(fields, None)
    first = await anext(frames)
    first_audio = time.perf_counter() - started
    async with record(prepend_frames(first, frames), "wav") as recording:
        end, elapsed = recording.end, time.perf_counter() - started
        seconds, truncated = end.usage.audio_seconds or 0, end.finish_reason == "length"
        return _Synthesis(recording.file.read(), seconds, first_audio, elapsed, truncated)


async def _transcribe_all(stage: Service, syntheses: list[_Synthesis]) -> list[str]:
    transcripts = []
    for speech in syntheses:
        frames = await stage.accept({"file": speech.wav}, None)
        transcripts.append("".join([frame.text async for frame in frames if isinstance(frame, Text)]).strip())
    return transcripts


def _print_report(texts: list[str], syntheses: list[_Synthesis], transcripts: list[str]) -> bool:
    """Print the results, and return whether the check passed."""
    for text, speech, transcript in zip(texts, syntheses, transcripts, strict=True):
        note = " (cut: it did not stop)" if speech.truncated else ""
        typer.echo(f"Said:  {text}\nHeard: {transcript}{note}\n")
    rate = word_error_rate(texts, transcripts)
    first_audio = median_low(speech.first_audio for speech in syntheses)
    speed = sum(speech.seconds for speech in syntheses) / sum(speech.elapsed for speech in syntheses)
    typer.echo(f"Word error rate: {rate:.1%}")
    typer.echo(f"First audio: {1000 * first_audio:,.0f} ms (median)")
    typer.echo(f"Speed: {speed:.2f} x real time, one request at a time")
    return rate <= _MAX_WORD_ERROR_RATE and not any(speech.truncated for speech in syntheses)
