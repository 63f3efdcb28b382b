"""Turns a sentence into the text tokens of each version of IndexTTS."""

import re
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from omnibus_services.engine.loading.tokenizer import RanksTokenizer, read_ranks
from omnibus_services.spec import explain_load_errors

MIXED = "zhen"  # This is Chinese with English in it.
# These are version 2.5's languages, by their rows in its embedding.
LANGUAGES = {"zh": 1, "en": 0, "ja": 7, "es": 3, "ar": 13, MIXED: 105}
HANZI = re.compile("[\u4e00-\u9fff]")
# Callers fix a pronunciation with pinyin and a tone, as in `xing2`, or in version 2.5 with `<word|sounds>`.
PINYIN = (
    r"(?i:(?<![a-z])(?:[zcs]h|[b-df-hj-np-tw-z](?<!v))?"
    r"(?:[iuüv]?(?:[aeo]ng|[ae][in]|ao|ou|[aeo])|[iuüv](?:ng?)?|[iu]u|ui|er|ng)[1-5](?!\d))"
)
ANNOTATION = r"<[^<>|]+\|[^<>|]+>"

# The models know only a few marks, and each stands for its kin.
_MARKS = {",": "：:；;，、", ".": "。", "!": "！", "?": "？", "-": "·—～~", "'": '"“”‘’（）()《》【】[]「」'}
_PLAIN_MARKS = {ord(mark): plain for plain, marks in _MARKS.items() for mark in marks}
_CONTRACTION = re.compile(r"\b(he|she|it|this|that|here|there|who|what|which|where|how)'s\b", re.IGNORECASE)
_CJK = re.compile(
    "[\u1100-\u11ff\u2e80-\ua4cf\ua840-\ud7af\uf900-\ufaff\ufe30-\ufe4f\uff65-\uffdc\U00020000-\U0002ffff]"
)
_KANA = re.compile("[\u3040-\u309f]+|[\u30a0-\u30ff]+")
_GPT2_PIECES = r"'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Special tokens follow the ranks. These are the places among them of the first language, and of the marks
# around phonemes and around pinyin.
_FIRST_LANGUAGE, _PHONEME_MARK, _PINYIN_MARK = 2, 122, 123


class PieceTokenizer:
    """Version 2 reads capitals, and each CJK character as a word."""

    def __init__(self, path: Path) -> None:
        with explain_load_errors(path, "a tokenizer"):
            self._pieces = SentencePieceProcessor(model_file=str(path))

    def __call__(self, text: str, language: str, normalize: bool) -> list[int]:
        words = _CJK.sub(r" \g<0> ", _simplify(text, normalize)).upper().split()
        tokens: list[int] = self._pieces.encode(" ".join(words))
        return tokens


class MultilingualTokenizer:
    """Version 2.5 reads the language's token, and then text in the one case that it learnt for it."""

    def __init__(self, path: Path) -> None:
        ranks = read_ranks(path)
        self._encode, self._first_special = RanksTokenizer(ranks, _GPT2_PIECES, {}).encode, len(ranks)

    def __call__(self, text: str, language: str, normalize: bool) -> list[int]:
        text = _simplify(text, normalize and language in ("zh", "en", MIXED))
        text = text.upper() if language == "es" else text if language == "ar" else text.lower()
        tokens, plain = [self._first_special + _FIRST_LANGUAGE + LANGUAGES[language]], " "
        if language == MIXED:  # It has no token, so the model learnt its name spelled out.
            tokens, plain = [], f"<|{MIXED}|> "
        for index, piece in enumerate(re.split(f"({ANNOTATION})", text)):
            word, _, sounds = piece[1:-1].upper().partition("|")
            if index % 2 == 0 or _KANA.fullmatch(sounds):
                plain += f" {sounds} " if index % 2 else piece
                continue
            mark = self._first_special + (_PINYIN_MARK if HANZI.search(word) else _PHONEME_MARK)
            tokens, plain = [*tokens, *self._encode(plain), mark, *self._encode(sounds), mark], ""
        return tokens + self._encode(plain)


def _simplify(text: str, normalize: bool) -> str:
    text = re.sub(r"\.{3}|,{3}|……", "…", text.translate(_PLAIN_MARKS))
    if not normalize:
        return text
    # After j, q and x, pinyin writes ü as u, and the vocabulary has it as v.
    text = re.sub(
        f"{ANNOTATION}|({PINYIN})",
        lambda found: re.sub("(?i)^([jqx])[uü]", r"\1v", found[0]) if found[1] else found[0],
        text,
    )
    return _CONTRACTION.sub(r"\1 is", text)
