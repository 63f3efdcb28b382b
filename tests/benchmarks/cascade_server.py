"""Answers aloud with faster-whisper, CTranslate2 and piper-tts, in their environment, for `conversation`.

Each line of input names a recording and whether to hurry, in JSON. The reply has each stage's seconds.
To hurry is to be told the language, and to stop writing once the first sentence has ended.
"""

import json
import os
import re
import sys
import tempfile
import time
from itertools import pairwise

import ctranslate2
import faster_whisper
import piper
import transformers


class Cascade:
    def __init__(self, transcriber, thinker, voice, instructions, max_tokens):
        transformers.logging.disable_progress_bar()
        cores, convert = os.cpu_count(), ctranslate2.converters.TransformersConverter
        with tempfile.TemporaryDirectory() as folder:
            files = ["tokenizer.json", "preprocessor_config.json"]
            convert(transcriber, copy_files=files).convert(folder, None, "int8", force=True)
            self.whisper = faster_whisper.WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=cores)
            convert(thinker).convert(folder, None, "int8", force=True)
            self.generator = ctranslate2.Generator(folder, compute_type="int8", intra_threads=cores)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(thinker)
        self.voice = piper.PiperVoice.load(voice)
        self.system, self.max_tokens = {"role": "system", "content": instructions}, int(max_tokens)

    def answer(self, path, hurry):
        times = [time.perf_counter()]
        segments, _ = self.whisper.transcribe(
            path, "en" if hurry else None, beam_size=1, temperature=0, without_timestamps=True
        )
        question = "".join(segment.text for segment in segments).strip()
        times.append(time.perf_counter())
        text = self.write(question, hurry)
        times.append(time.perf_counter())
        next(iter(self.voice.synthesize(text)))
        return [after - before for before, after in pairwise([*times, time.perf_counter()])]

    def write(self, question, hurry):
        """The instructions are a static prompt, which CTranslate2 keeps in its cache."""
        static = self.tokens([self.system])
        prompt = self.tokens([self.system, {"role": "user", "content": question}], add_generation_prompt=True)
        written = []

        def take(step):
            written.append(step.token_id)
            return bool(hurry and re.search(r"[.!?]$", step.token))

        self.generator.generate_batch(
            [prompt[len(static) :]],
            static_prompt=static,
            max_length=self.max_tokens,
            include_prompt_in_result=False,
            callback=take,
        )
        return self.tokenizer.decode(written, skip_special_tokens=True)

    def tokens(self, chat, **options):
        ids = self.tokenizer.apply_chat_template(chat, **options)["input_ids"]
        return self.tokenizer.convert_ids_to_tokens(ids)


if __name__ == "__main__":
    cascade = Cascade(*sys.argv[1:])
    versions = (
        f"faster-whisper {faster_whisper.__version__}, CTranslate2 {ctranslate2.__version__}, piper-tts"
    )
    print(json.dumps(versions), flush=True)
    for request in map(json.loads, sys.stdin):
        print(json.dumps(cascade.answer(*request)), flush=True)
