import random

from omnibus_services.text.phonemizer import Phonemizer


def test_no_text_changes_how_the_next_is_pronounced():
    phonemizer, config, generator = Phonemizer(), {"espeak": {"voice": "en"}}, random.Random(0)
    expected = phonemizer.phonemize(config, ["Hello there."])
    endings = [
        "..",
        *("".join(generator.choices(".,!?:-'\"()[ 1a…。", k=generator.randrange(1, 5))) for _ in range(500)),
    ]
    for ending in endings:
        phonemizer.phonemize(config, [f"Wait{ending}"])
        assert phonemizer.phonemize(config, ["Hello there."]) == expected, ending
