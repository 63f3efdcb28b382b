"""Finds which word each phoneme of a sentence belongs to, and times the words from the phonemes' times.

espeak-ng reports no places in the text. It joins words ("of the"), and reads a number as several. So the
sentence's phonemes are matched, by edit distance, with those of its words when each is said alone.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from rapidfuzz.distance import Levenshtein

from omnibus.protocol.frames import Text
from omnibus_services.text.ipa import STRESS_MARKS, VOWELS
from omnibus_services.text.words import Span, Word, timed_words

Phonemes = Sequence[str]
Owners = list[int | None]  # Each phoneme has the index of its word. A space or punctuation has None.

SILENT = frozenset(" .,;:!?¡¿…—–-\"'“”‘’«»()[]。，、；：！？")
_BREAK_WEIGHT = 4  # A space is the best sign of where a word starts, so it counts as two phonemes.


def match_words(alone: Sequence[Phonemes], sentence: Phonemes) -> Owners:
    """Return the word that each phoneme matches, if any. A space counts as part of the word after it."""
    expected = [(key, index) for index, word in enumerate(alone) if word for key, _ in _keys([" ", *word])]
    actual = [(key, place - 1) for key, place in _keys([" ", *sentence])]
    owners: Owners = [None] * len(sentence)
    for block in Levenshtein.opcodes([key for key, _ in expected], [key for key, _ in actual]):
        pairs = zip(
            expected[block.src_start : block.src_end], actual[block.dest_start : block.dest_end], strict=False
        )
        for (_, word), (_, place) in pairs:
            if place >= 0:
                owners[place] = word
    return owners


def _keys(phonemes: Phonemes) -> Iterator[tuple[str, int]]:
    """Yield what is compared, with its place. Context changes stress, and often one vowel for another."""
    for place, phoneme in enumerate(phonemes):
        if phoneme == " ":
            yield from [(phoneme, place)] * _BREAK_WEIGHT
        elif phoneme not in SILENT and phoneme not in STRESS_MARKS + "ː":
            yield "vowel" if phoneme[0] in VOWELS or phoneme[0].isupper() else "consonant", place
            yield phoneme, place


def find_owners(alone: Sequence[Phonemes], pieces: Sequence[Phonemes]) -> list[Owners]:
    """Return the owners of each piece's phonemes. One that matches nothing joins the word before it."""
    sentence = [phoneme for piece in pieces for phoneme in (*piece, " ")]
    matched = match_words(alone, sentence)
    owner = next((index for index in matched if index is not None), None)
    owners: Owners = []
    for place, phoneme in enumerate(sentence):
        match = matched[place + 1 if phoneme in STRESS_MARKS else place]  # Stress belongs to the next vowel.
        owner = owner if match is None else match
        owners.append(None if phoneme in SILENT else owner)
    rest = iter(owners)
    return [list(islice(rest, len(piece) + 1))[:-1] for piece in pieces]


class WordTimer:
    """Times the words of a sentence that is spoken in one or more pieces."""

    def __init__(self, words: Sequence[Word], owners: Sequence[Owners]) -> None:
        self._words, self._owners = words, list(owners)
        self._spans: dict[int, Span] = {}  # These count from the start of the first piece.
        self._clock = 0.0
        self._sent = 0

    def time_piece(self, edges: Sequence[float], seconds: float, elapsed: float) -> Iterator[Text]:
        """Yield the frame of the words that end in the next piece, if there are any.

        `edges` has the start of each phoneme, and the end of the last, in the piece's `seconds` of audio.
        The job has yielded `elapsed` of that audio.
        """
        start = self._clock
        self._clock += seconds
        for owner, (begins, ends) in zip(self._owners.pop(0), pairwise(map(float, edges)), strict=True):
            if owner is not None:
                self._spans[owner] = (self._spans.get(owner, (start + begins,))[0], start + ends)
        end = self._finished_words()
        spans = [self._spans.get(index) for index in range(self._sent, end)]
        if any(spans) or (spans and end == len(self._words)):
            words, self._sent = self._words[self._sent : end], end
            yield timed_words(words, spans, start + elapsed)

    def _finished_words(self) -> int:
        """A word waits for the piece in which it ends, and so does what is written against it."""
        later = (owner for piece in self._owners for owner in piece if owner is not None)
        end = next(later, len(self._words))
        while self._sent < end < len(self._words) and not self._words[end - 1].written[-1:].isspace():
            end -= 1
        return end
