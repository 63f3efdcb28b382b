"""Text to phoneme ids, in a child process.

espeak-ng is C that overflows its buffers on some texts. Here that costs one request, where in
the worker it would cost every request, and then each replica that the text was sent on to.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

from piper import PiperConfig, PiperVoice

from omnibus.text import best_break

# The encoder cannot be interrupted, and its cost grows faster than the sentence.
MAX_PHONEMES = 260

# espeak-ng gathers "A.B.C." into one word, and a long run of it overflows.
_DOTTED_RUN = re.compile(r"(?:[^.]{1,4}\.){8,}")


class Phonemizer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child = _start_child()

    def phoneme_ids(self, config: Path, text: str) -> list[list[int]]:
        """The ids of each piece that the network is to take whole."""
        with self._lock:
            if self._child.poll() is not None:
                self._child = _start_child()
            assert self._child.stdin and self._child.stdout
            print(json.dumps([str(config), text]), file=self._child.stdin, flush=True)
            if not (answer := self._child.stdout.readline()):
                raise RuntimeError(f"The phonemizer exited with status {self._child.wait()}.")
        pieces: list[list[int]] = json.loads(answer)
        return pieces


def _start_child() -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@cache
def _library_voice(config: str) -> PiperVoice:
    return PiperVoice(session=None, config=PiperConfig.from_dict(json.loads(Path(config).read_bytes())))


def _phoneme_ids(config: str, text: str) -> list[list[int]]:
    text = _DOTTED_RUN.sub(lambda run: re.sub(r" ?\.", ". ", run[0]), text)
    text = re.sub(r"\[+", "[", text)  # the library takes double brackets for raw phonemes
    voice, pieces = _library_voice(config), []
    # Without the space, espeak-ng keeps the last of two closing dots, and says it to the next caller.
    for phonemes in voice.phonemize(text + " "):
        while phonemes:
            end = best_break(phonemes[:MAX_PHONEMES]) if len(phonemes) > MAX_PHONEMES else len(phonemes)
            pieces.append(voice.phonemes_to_ids(phonemes[:end]))
            phonemes = phonemes[end:]
    return pieces


def _serve() -> None:
    """Until the worker's end of the pipe closes: a signal to both must not cut its drain short."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no answer
    for line in sys.stdin:
        print(json.dumps(_phoneme_ids(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
