"""espeak-ng has readings of its own, so these follow a text from the stream down to its phonemes."""

import pytest

from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.stream import SEGMENT_BYTES, TextStream
from omnibus_services.text.words import spoken_text
from omnibus_services.tts.kokoro.adapter import KokoroAdapter
from omnibus_services.tts.piper.adapter import PiperAdapter

# These are without stress marks and spaces.
PHONEMES = {
    "Plan A is good.": "plæneɪɪz",
    "A cat saw A Tale of Two Cities.": "ɐkætsɔːɐteɪl",
    "An A4 sheet.": "ɐneɪfɔːɹ",
    "So a + b is it.": "soʊeɪplʌsbiː",
    r"$A = \pi r^2$": "eɪiːkwəlzpaɪɑːɹskwɛɹd",
    "Henry VIII had an IV drip.": "hɛnɹiðɪeɪtθhædɐnaɪviːdɹɪp",
    "CHAPTER IV": "tʃæptɚfɔːɹ",
    "IT WAS US AGAINST THE TIDE, said the BBC.": "ɪtwʌzʌsɐɡɛnstðətaɪd,sɛdðəbiːbiːsiː",
    "The EPA's ETA is soon.": "iːpiːeɪziːtiːeɪɪz",
    "Come at 9am Monday.": "naɪneɪɛmmʌndeɪ",
    "Weʼll win 🎉 hands [1][2].": "wiːlwɪnhændz.",
    "If x < 5, it is –3°C.": "lɛsðɐnfaɪv,ɪɾɪzmaɪnəsθɹiː",
}


@pytest.fixture(scope="module")
def phonemizer():
    return Phonemizer()


@pytest.mark.parametrize("adapter", [PiperAdapter, KokoroAdapter])
@pytest.mark.parametrize("written", PHONEMES)
async def test_espeak_says_what_the_text_means(phonemizer, adapter, written):
    stream = TextStream(written, language="en", spell=adapter.spell)
    (spoken,) = [spoken_text(words) async for _, words in stream.parts(SEGMENT_BYTES)]
    ((sentence,),) = phonemizer.phonemize({"espeak": {"voice": "en-us"}}, [spoken])
    assert PHONEMES[written] in "".join(symbol for symbol in sentence if symbol not in "ˈˌʲ ")
