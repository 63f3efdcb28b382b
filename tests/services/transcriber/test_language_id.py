import pytest

from omnibus_services.transcriber.whisper.language_id import candidate_languages, find_other_language


def english(probability):
    return {"en": probability, "de": 1 - probability}


@pytest.mark.parametrize(
    ("probability", "seconds", "expected"), [(0.01, 3, "de"), (0.2, 20, "en"), (0.01, 0.5, "en")]
)
def test_only_strong_evidence_changes_the_language(probability, seconds, expected):
    assert candidate_languages("en", english(probability), seconds, at_switch=False) == [expected]


def test_a_tie_does_not_unseat_the_likeliest_language():
    assert candidate_languages("es", {"es": 0.22, "ca": 0.19}, 4, at_switch=True) == ["es"]


def test_a_window_in_which_no_language_stands_out_has_no_switch():
    utterances = [{"en": 0.25, "ru": 0.01}, {"en": 0.01, "ru": 0.88}]
    assert find_other_language({"en": 0.13, "ru": 0.11}, utterances, [3, 2]) is None


def test_tied_languages_are_all_tried():
    languages = {"ca": 0.42, "es": 0.24, "it": 0.1, "en": 0.02}
    assert candidate_languages("en", languages, 4, at_switch=False) == ["ca", "es"]


@pytest.mark.parametrize(("at_switch", "expected"), [(False, ["en"]), (True, ["en", "pt", "es"])])
def test_weak_evidence_counts_only_at_a_switch(at_switch, expected):
    assert candidate_languages("en", {"pt": 0.28, "es": 0.2, "en": 0.05}, 4, at_switch) == expected


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([1, 0.25, 1], None),
        ([0.25, 1], None),
        ([1, 0.7, 0.3, 0], (2, 4)),
        ([0.4, 0, 1, 0], (2, 3)),
        ([0.5, 0.5], None),
    ],
)
def test_a_switch_needs_a_clear_second_language(probabilities, expected):
    utterances = list(map(english, probabilities))
    assert find_other_language(english(0.5), utterances, [1.5] * len(utterances)) == expected


@pytest.mark.parametrize(("seconds", "expected"), [(1.5, False), (4, True)])
def test_a_long_absence_of_the_first_language_is_a_switch(seconds, expected):
    clear, unclear = {"en": 1, "de": 0, "nl": 0}, {"en": 0.02, "de": 0.5, "nl": 0.48}
    assert find_other_language(clear, [clear, unclear], [3, seconds]) == ((1, 2) if expected else None)
    assert find_other_language(clear, [unclear, clear], [seconds, 3]) == ((0, 1) if expected else None)


def test_a_language_that_the_whole_window_rules_out_sets_no_switch():
    utterances = [{"de": 0.6, "yi": 0.01}, {"de": 0.3, "yi": 0.7}, {"de": 0.05, "yi": 0.95}]
    assert find_other_language({"de": 0.98, "yi": 0.02}, utterances, [3, 3, 3]) is None
