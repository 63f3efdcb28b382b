import pytest

from omnibus_services.transcriber.whisper.language_id import choose_language, find_switch


def english(probability):
    return {"en": probability, "de": 1 - probability}


@pytest.mark.parametrize(
    ("probability", "seconds", "expected"), [(0.01, 3, "de"), (0.2, 20, "en"), (0.01, 0.5, "en")]
)
def test_only_strong_evidence_changes_the_language(probability, seconds, expected):
    assert choose_language("en", english(probability), seconds) == expected


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [([1, 0.2, 1], None), ([0.2, 1], None), ([1, 0.7, 0.3, 0], 2), ([0.4, 0, 1, 0], 2), ([0.5, 0.5], None)],
)
def test_a_switch_needs_a_clear_second_language(probabilities, expected):
    assert find_switch(list(map(english, probabilities)), [1.5] * len(probabilities)) == expected


@pytest.mark.parametrize(("seconds", "expected"), [(1.5, None), (4, 1)])
def test_a_long_absence_of_the_first_language_is_a_switch(seconds, expected):
    clear, unclear = {"en": 1, "de": 0, "nl": 0}, {"en": 0.02, "de": 0.5, "nl": 0.48}
    assert find_switch([clear, unclear], [3, seconds]) == expected
    assert find_switch([unclear, clear], [seconds, 3]) == expected
