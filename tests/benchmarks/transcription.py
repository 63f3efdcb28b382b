"""Word errors and time of the transcriber, on recordings with known transcripts.

.venv/bin/python -m tests.benchmarks.transcription FOLDER [--dtype float32] [--language en] [--verbose]

Each NAME.txt under FOLDER is the transcript of the recording NAME.* beside it, and is empty if nobody speaks.
Each subfolder is a row of the table.
"""

import argparse
import asyncio
import time
from pathlib import Path

import jiwer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from omnibus.transcripts import Transcript
from tests.support.transcribers import load_transcriber

normalize = BasicTextNormalizer()


async def measure(stage, transcripts, language, verbose):
    """Return the numbers of words and errors, and the seconds of audio and of work."""
    words = errors = audio_seconds = 0
    start = time.perf_counter()
    for path in transcripts:
        (recording,) = (each for each in path.parent.iterdir() if each.stem == path.stem and each != path)
        request = {"file": recording.read_bytes(), "language": language}
        heard = await Transcript.of(await stage.accept(request, None))
        said = normalize(path.read_text())
        counts = jiwer.process_words(said, normalize(heard.text))
        wrong = counts.substitutions + counts.deletions + counts.insertions
        words, errors = words + len(said.split()), errors + wrong
        audio_seconds += heard.end.usage.audio_seconds
        if verbose:
            print(f"{recording}: {wrong} errors, {heard.end.usage.output_tokens} tokens: {heard.text}")
    return words, errors, audio_seconds, time.perf_counter() - start


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--dtype")
    parser.add_argument("--language", help="without it, the language is detected")
    parser.add_argument("--verbose", action="store_true", help="print each recording's text")
    arguments = parser.parse_args()
    stage = load_transcriber(arguments.model, arguments.dtype)
    print("| Recordings | Files | Words | Word errors | Audio | Time |\n|---|---|---|---|---|---|")
    for folder in sorted({path.parent for path in arguments.folder.rglob("*.txt")}):
        transcripts = sorted(folder.glob("*.txt"))
        words, errors, audio, took = await measure(stage, transcripts, arguments.language, arguments.verbose)
        row = [folder.name, len(transcripts), words, errors, f"{audio:.0f} s", f"{took:.1f} s"]
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
