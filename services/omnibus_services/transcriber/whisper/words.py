"""Splits text into words, and finds when each one is said."""

import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from omnibus_services.transcriber.whisper.decoding import WindowDecoder
from omnibus_services.transcriber.window import Window

UNSPACED_LANGUAGES = {"zh", "ja", "th", "lo", "my", "yue"}
_PROMPT_TOKENS = 4
_PIECE_LENGTH = 2  # characters
_LETTER_FRAMES = 5


class Spelling(NamedTuple):
    tokens: list[int]
    num_spoken: int  # The tokens after these are closing punctuation, which takes up the pause.


class WordAligner:
    """Words are fed to the decoder in short pieces, whose times are more exact than those of whole words.

    A word's text includes the space before it.
    """

    def __init__(self, decoder: WindowDecoder, tokenizer: Any) -> None:
        self.max_tokens = decoder.engine.size.context - _PROMPT_TOKENS
        self._decoder, self._tokenizer = decoder, tokenizer

    def spell(self, word: str, max_tokens: int, piece_length: int = _PIECE_LENGTH) -> Spelling:
        length = max((at for at, character in enumerate(word, 1) if _is_spoken(character)), default=0)
        pieces = [word[at : min(at + piece_length, length)] for at in range(0, length, piece_length)]
        spoken = [token for piece in pieces[:max_tokens] for token in self.text_tokens(piece)][:max_tokens]
        return Spelling([*spoken, *self.text_tokens(word[length:])][:max_tokens], len(spoken))

    def spell_to_fit(self, words: Sequence[str]) -> list[Spelling]:
        """Spell the words in the shortest pieces with which all of them fit in the context."""
        for piece_length in (_PIECE_LENGTH, 2 * _PIECE_LENGTH, self.max_tokens):
            spellings = [self.spell(word, self.max_tokens, piece_length) for word in words]
            if sum(len(spelling.tokens) for spelling in spellings) <= self.max_tokens:
                return spellings
        return [self.spell(word, self.max_tokens // len(words), self.max_tokens) for word in words]

    def align(
        self, slot: int, language: str, task: str, window: Window, words: Sequence[Spelling]
    ) -> list[tuple[int, int]]:
        """Return each word's first frame and the frame after its last. The slot holds the encoded window."""
        prompt = self._decoder.vocabulary.build_prompt([], language, task, with_timestamps=False)
        tokens = [token for word in words for token in word.tokens]
        starts = self._decoder.align(slot, prompt, len(window), tokens)
        firsts, spans = accumulate((len(word.tokens) for word in words), initial=0), []
        for word, first in zip(words, firsts, strict=False):
            start, end = starts[first], starts[first + word.num_spoken]
            if word.num_spoken and language not in UNSPACED_LANGUAGES:
                # The first piece is a space and a letter, and the space takes up the end of the word before.
                start = max(start, starts[first + 1] - _LETTER_FRAMES)
            spans.append(window.trim(start, end))
        return spans

    def text_tokens(self, text: str) -> list[int]:
        """Tokenize a text, without any special token that it spells out."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in tokens if token < self._decoder.vocabulary.eot]


def split_words(tokenizer: Any, tokens: Sequence[int], language: str) -> list[list[int]]:
    """Return the tokens of each word, with the space before it and its punctuation."""
    detokenizer, words, pending = DecodeStream(skip_special_tokens=True), list[list[int]](), []
    for token in tokens:
        pending.append(token)
        if piece := detokenizer.step(tokenizer, token):  # A character may take several tokens.
            starts_word = piece[0].isspace() or (language in UNSPACED_LANGUAGES and _is_spoken(piece[0]))
            if starts_word or not words:
                words.append([])
            words[-1] += pending
            pending = []
    return words


def strip_punctuation(word: str) -> str:
    return word.strip("".join(character for character in word if not _is_spoken(character)))


def _is_spoken(character: str) -> bool:
    return character in "%#&@" or unicodedata.category(character)[0] not in "PZ"
