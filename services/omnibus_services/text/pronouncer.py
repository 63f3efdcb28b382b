"""Turns a sentence's words into one voice's phonemes, with the pronunciations that the user gave."""

import re
import unicodedata
from collections.abc import Callable, Container, Sequence
from itertools import chain
from typing import Any

from omnibus.errors import invalid_field, quote_text
from omnibus_services.text.ipa import STRESS_MARKS, VOWELS, possessive_ending, to_espeak
from omnibus_services.text.phoneme_times import SILENT, Phonemes, WordTimer, find_owners, match_words
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.words import Word, spoken_text

_POSSESSIVE = re.compile(r"['’ʼ]s\b", re.IGNORECASE)
_STAND_IN = "bazkomflig"  # It is long, and like no real word, so that it is found among any phonemes.
_NUMBERED_TONES = ("cmn", "yue", "vi")  # espeak-ng writes these languages' tones as digits.


class Pronouncer:
    def __init__(
        self,
        phonemizer: Phonemizer,
        settings: dict[str, Any],
        alphabet: Container[str],
        respell: Callable[[str], Phonemes] | None = None,
    ) -> None:
        """`settings` is the phonemizer's. `respell` converts espeak-ng's IPA to the voice's `alphabet`."""
        self._phonemizer, self._settings = phonemizer, settings
        self._alphabet, self._respell = alphabet, respell
        uses_espeak = settings.get("phoneme_type", "espeak") == "espeak"
        self._espeak_voice: str = settings["espeak"]["voice"] if uses_espeak else ""

    def check_ipa(self, ipa: str) -> None:
        """Refuse a pronunciation that the voice cannot say."""
        self._read_ipa(ipa)

    def phonemize(self, words: Sequence[Word]) -> list[list[str]]:
        """Return the phonemes of each sentence that the phonemizer finds. All are in the alphabet."""
        words, given = self._use_stand_ins(words)
        (sentences,) = self._phonemize([spoken_text(words)])
        if not given:
            return sentences
        flat = [phoneme for sentence in sentences for phoneme in (*sentence, " ")]
        return _replace_words(sentences, match_words(self._each_alone(words), flat), given)

    def word_timer(self, words: Sequence[Word], pieces: Sequence[Phonemes]) -> WordTimer:
        """`pieces` is what `phonemize` gave, cut anywhere, with or without the spaces at the cuts."""
        spoken, given = self._use_stand_ins(words)
        alone = [given.get(index, word) for index, word in enumerate(self._each_alone(spoken))]
        return WordTimer(words, find_owners(alone, pieces))

    def _phonemize(self, texts: Sequence[str]) -> list[list[list[str]]]:
        return [
            [
                [phoneme for phoneme in self._in_alphabet(sentence) if phoneme in self._alphabet]
                for sentence in sentences
            ]
            for sentences in self._phonemizer.phonemize(self._settings, texts)
        ]

    def _in_alphabet(self, phonemes: Phonemes) -> Phonemes:
        return self._respell("".join(phonemes)) if self._respell else phonemes

    def _each_alone(self, words: Sequence[Word]) -> list[list[str]]:
        """Alone, punctuation would be read by its name. So would a letter, which gets a word after it."""
        texts = ["" if SILENT.issuperset(word.spoken) else word.spoken.strip() for word in words]
        letters = [bool(self._espeak_voice) and len(text) == 1 and text.islower() for text in texts]
        texts = [
            f"{text} {_STAND_IN}" if letter else text for text, letter in zip(texts, letters, strict=True)
        ]
        alone = [list(chain.from_iterable(sentences)) for sentences in self._phonemize(texts)]
        for phonemes, letter in zip(alone, letters, strict=True):
            if " " in phonemes and (letter or phonemes[-1] == " "):
                del phonemes[len(phonemes) - 1 - phonemes[::-1].index(" ") :]
        return alone

    def _use_stand_ins(self, words: Sequence[Word]) -> tuple[list[Word], dict[int, list[str]]]:
        """Put a made-up word in the place of each that has IPA, and return their phonemes by index.

        The sentence is then phonemized whole, so its other words keep their stress and their weak forms.
        """
        spoken, given = list(words), {}
        for index, word in enumerate(words):
            if word.ipa is None:
                continue
            ipa = self._read_ipa(word.ipa)
            after = words[index + 1].spoken if index + 1 < len(words) else ""
            if self._espeak_voice.startswith("en") and _POSSESSIVE.match(after):
                ipa, after = ipa + possessive_ending(ipa), after[2:]
                spoken[index + 1] = words[index + 1]._replace(spoken=after)
            given[index] = list(self._in_alphabet(ipa))
            # The word before may depend on the first sound ("the"), and a sentence's end on the capital.
            stand_in = _STAND_IN[1:] if ipa.lstrip(STRESS_MARKS)[0] in VOWELS else _STAND_IN
            stand_in = stand_in if word.written[:1].islower() else stand_in.title()
            spoken[index] = word._replace(spoken=f" {stand_in}{' ' * after[:1].isalnum()}")
        return spoken, given

    def _read_ipa(self, written: str) -> str:
        if not self._espeak_voice:
            raise invalid_field("input", "This voice's phonemes are not IPA. Respell the word instead.")
        ipa = to_espeak(written, self._espeak_voice)
        # A respelling may drop a length mark, which its voice infers, but no sound.
        dropped = [symbol for symbol in ipa if symbol != "ː" and not self._in_alphabet(symbol)]
        for symbol in (*dropped, *self._in_alphabet(ipa)):
            if symbol in dropped or symbol not in self._alphabet or not self._is_phonetic(symbol[0]):
                name = unicodedata.name(symbol[0], "no name").lower()
                raise invalid_field(
                    "input",
                    f"This voice has no sound for {quote_text(symbol)} (U+{ord(symbol[0]):04X}, {name}) in "
                    f"the pronunciation {quote_text(written)}. Use the nearest IPA symbol, or leave it out.",
                )
        if not any(unicodedata.category(symbol) in ("Ll", "Lo") for symbol in ipa):
            raise invalid_field("input", f"The pronunciation {quote_text(written)} has no sounds. Give IPA.")
        return ipa

    def _is_phonetic(self, symbol: str) -> bool:
        """An alphabet also has punctuation, and signs for padding and for the ends of a sentence."""
        if symbol.isdigit():
            return self._espeak_voice.startswith(_NUMBERED_TONES)
        return symbol == " " or symbol.isalpha() or not (symbol.isascii() or symbol in SILENT)


def _replace_words(
    sentences: list[list[str]], matched: Sequence[int | None], given: dict[int, list[str]]
) -> list[list[str]]:
    """Replace each stand-in, from its first matched phoneme to its last, with the phonemes given for it."""
    offset, left = 0, dict(given)
    for sentence in sentences:
        places: dict[int, list[int]] = {}
        for place, phoneme in enumerate(sentence):
            if (index := matched[offset + place]) in left and phoneme not in SILENT:
                places.setdefault(index, []).append(place)
        offset += len(sentence) + 1
        for index, found in reversed(places.items()):
            start = found[0] - (found[0] > 0 and sentence[found[0] - 1] in STRESS_MARKS)
            sentence[start : found[-1] + 1] = left.pop(index)
    if left:
        raise invalid_field("input", "A pronunciation has no place in its sentence. Put spaces around it.")
    return sentences
