import base64

import pytest

from omnibus.errors import SetupError
from omnibus_services.engine.loading.tokenizer import RanksTokenizer, read_ranks

TOKENS = [*(bytes([byte]) for byte in range(256)), b"ab", b"b "]
TAGS = {"<|end|>": 300, "<|laugh|>": 301}


def load(path, tokens):
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens)))
    return RanksTokenizer(read_ranks(path), r"\w+|\W", TAGS, r"<\|laugh\|>")


def test_tokens_merge_within_the_patterns_pieces_and_only_open_tags_are_special(tmp_path):
    tokenizer = load(tmp_path / "ranks", TOKENS)
    assert tokenizer.encode("ab b <|laugh|><|end|>") == [256, *b" b ", 301, *b"<|end|>"]
    assert tokenizer.encode_template("{text}<|end|>", text="ab") == [256, 300]


def test_a_truncated_or_foreign_file_is_refused_at_load(tmp_path):
    with pytest.raises(SetupError, match="lacks some of the 256 bytes"):
        load(tmp_path / "ranks", TOKENS[:200])
    (tmp_path / "ranks").write_text("not a file of ranks")
    with pytest.raises(SetupError, match="ranks does not load as tokenizer"):
        read_ranks(tmp_path / "ranks")
