"""Serves a chat model with CTranslate2 in int8, for `tokens`. This runs in the peer's own environment.

Each line of input is a batch of chats in JSON. Each line of output has the number of tokens of each reply.
"""

import json
import os
import sys
import tempfile

import ctranslate2
import transformers


def main(repository, new_tokens):
    transformers.logging.disable_progress_bar()
    tokenizer, cores = transformers.AutoTokenizer.from_pretrained(repository), os.cpu_count()
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(repository).convert(folder, None, "int8", force=True)
        # The cores either share one batch, or each take a part of it. The CPU decides which is faster.
        generators = {
            workers: ctranslate2.Generator(
                folder, compute_type="int8", inter_threads=workers, intra_threads=cores // workers
            )
            for workers in (1, cores)
        }
    print(json.dumps(ctranslate2.__version__), flush=True)
    for chats, workers in map(json.loads, sys.stdin):
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        results = generators[workers].generate_batch(
            list(map(tokenizer.convert_ids_to_tokens, prompts)),
            max_batch_size=-(-len(chats) // workers),
            min_length=new_tokens,
            max_length=new_tokens,
            include_prompt_in_result=False,
        )
        replies = [result.sequences_ids[0] for result in results]
        tokenizer.batch_decode(replies)
        print(json.dumps(list(map(len, replies))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
