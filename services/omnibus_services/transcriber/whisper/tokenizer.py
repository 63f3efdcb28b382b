"""Loads Whisper's tokenizer, in either of the forms in which transformers saves it."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omnibus_services.spec import explain_load_errors


def load_tokenizer(folder: Path) -> Tokenizer:
    with explain_load_errors(folder, "Whisper's tokenizer"):
        if (path := folder / "tokenizer.json").is_file():
            tokenizer = Tokenizer.from_file(str(path))
            tokenizer.no_truncation()  # Training may have left these on.
            tokenizer.no_padding()
        else:
            tokenizer = Tokenizer(
                models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
            )
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
