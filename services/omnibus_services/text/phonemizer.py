"""Converts text to phonemes with piper-tts (GPL-3.0, since it embeds espeak-ng), in a child process.

espeak-ng is C code that overflows its buffers on some texts. A crash in the child fails one request. In the
worker it would fail every request, and then crash each replica on which the text was retried.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from piper import PiperConfig, PiperVoice

# espeak-ng silently drops what a clause has beyond 1,000 phonemes, which numbers soon reach.
_SAFE_PHONEMES = 700
# espeak-ng gathers "A.B.C." into one word, and a long run of it overflows.
_DOTTED_RUN = re.compile(r"(?:[^.]{1,4}\.){8,}")


class Phonemizer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child = _start_child()
        atexit.register(lambda: self._child.kill())  # A hung child would never see its pipe close.

    def phonemize(self, settings: dict[str, Any], texts: Sequence[str]) -> list[list[list[str]]]:
        """Return each text's sentences as phonemes. `settings` names the language as a voice's JSON does."""
        with self._lock:
            if self._child.poll() is not None:
                self._child = _start_child()
            assert self._child.stdin and self._child.stdout
            print(json.dumps([json.dumps(settings), texts]), file=self._child.stdin, flush=True)
            if not (answer := self._child.stdout.readline()):
                raise RuntimeError(f"The phonemizer exited with status {self._child.wait()}.")
        phonemes: list[list[list[str]]] = json.loads(answer)
        return phonemes


def _start_child() -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@cache
def _library_voice(settings: str) -> PiperVoice:
    unused = {"num_symbols": 0, "num_speakers": 1, "audio": {"sample_rate": 0}, "phoneme_id_map": {}}
    return PiperVoice(session=None, config=PiperConfig.from_dict(unused | json.loads(settings)))


def _phonemize(settings: str, text: str) -> list[list[str]]:
    text = _DOTTED_RUN.sub(lambda run: re.sub(r" ?\.", ". ", run[0]), text)
    text = re.sub(r"\[+", "[", text)  # The library reads double brackets as raw phonemes.
    return _phonemize_in_parts(_library_voice(settings), text)


def _phonemize_in_parts(voice: PiperVoice, text: str) -> list[list[str]]:
    # Without the space, espeak-ng keeps the last of two closing dots, and says it to the next caller.
    sentences = voice.phonemize(text + " ")
    if len(text) < 4 or all(len(sentence) < _SAFE_PHONEMES for sentence in sentences):
        return sentences
    from omnibus.text import find_break  # This brings the whole client, which the child seldom needs.

    middle = find_break(text[: len(text) * 2 // 3])
    return _phonemize_in_parts(voice, text[:middle]) + _phonemize_in_parts(voice, text[middle:])


def _serve() -> None:
    """Serve until the worker closes the pipe. Signals are ignored, so that the worker can drain."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # A library's prints must not mix with the answers.
    for line in sys.stdin:
        settings, texts = json.loads(line)
        print(json.dumps([_phonemize(settings, text) for text in texts]), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
