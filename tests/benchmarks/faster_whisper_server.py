"""Serves faster-whisper in int8, for `transcription_speed`. This runs in the peer's own environment.

Each line of input names a file, its language and whether to batch it, in JSON. Each line of output is a text.
"""

import json
import os
import sys
import tempfile

import ctranslate2
import faster_whisper


def main(repository):
    with tempfile.TemporaryDirectory() as folder:
        files = ["tokenizer.json", "preprocessor_config.json"]
        ctranslate2.converters.TransformersConverter(repository, copy_files=files).convert(
            folder, None, "int8", force=True
        )
        model = faster_whisper.WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=os.cpu_count())
    pipeline = faster_whisper.BatchedInferencePipeline(model)
    print(json.dumps(faster_whisper.__version__), flush=True)
    for path, language, batched in map(json.loads, sys.stdin):
        segments, _ = (pipeline if batched else model).transcribe(
            path, language, beam_size=1, temperature=0, without_timestamps=True
        )
        print(json.dumps("".join(segment.text for segment in segments)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
