import random

import pytest

from omnibus import OmnibusError
from omnibus.protocol.frames import Input
from omnibus.text import MAX_SENTENCE_CHARACTERS, TextSplitter
from omnibus_services.tts.script import Script


def split_sentences(text, pieces=None, language=None):
    script, found = Script(text, next_input=object() if pieces is not None else None, language=language), []
    inputs = iter([*(Input(text=piece) for piece in pieces or ()), Input(last=True)])
    while True:
        reading = script.next_sentence()
        try:
            next(reading)
            while True:
                reading.send(next(inputs))
        except StopIteration as stop:
            if stop.value is None:
                return found
            found.append(stop.value)


@pytest.mark.parametrize(
    "expected",
    [
        ["One.", "Two!", "Three?", "Four"],
        ["I am <going|G OW1 . IH0 NG> home.", "Is 1 < 2 | 3 true.", "It is."],
        ["Dr. Jones paid 3.50 at example.com, e.g. on Monday.", "J. Smith did not."],
        ['"Stop!"', "She stopped."],
        ["No.", "It is No. 5."],
        ["नमस्ते।", 'उसने कहा, "चलो।"', "ठीक है॥", "हाँ"],
        ["كيف حالك؟", "یہ ٹھیک ہے۔", "نعم"],
        ["«សួស្តី។»", "បន្លែ ។ល។", "မင်္ဂလာပါ။", "ሰላም።", "ነህ፧", "Բարեւ։", "Այո"],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(expected):
    text = " ".join(expected)
    assert split_sentences(text) == split_sentences("", pieces=text) == expected


def test_other_scripts_blank_lines_and_control_characters():
    assert split_sentences("你好。再见！") == ["你好。", "再见！"]
    assert split_sentences("Title\r\n\r\nA wrapped\r\nline with\x00a NUL") == [
        "Title",
        "A wrapped line with a NUL",
    ]


def test_an_arabic_comma_ends_a_clause_and_no_number():
    splitter = TextSplitter("clause")
    splitter.add("1،500 ريال، نعم")
    assert splitter.take() == "1،500 ريال،"


def test_code_and_titles_stay_whole():
    text = "Gen. Lee wrote `<b>` and `a_*` in Vol. 2 of it."
    assert split_sentences(text, language="en") == ["General Lee wrote <b> and a_* in volume two of it."]


def test_a_terminals_colours_are_not_read():
    assert split_sentences("\x1b[32mIt is 7℃\x1b[0m", language="en") == ["It is seven degrees Celsius"]


def test_a_long_sentence_is_cut_at_a_clause():
    clause = "word " * 59 + "end,"
    assert split_sentences(f"{clause} {clause}") == [clause, clause]


def test_no_letter_is_lost_however_the_text_arrives():
    generator = random.Random(0)
    tokens = [
        "a",
        "Bc",
        "Dr.",
        "3.5",
        "好",
        "x" * 450,
        "y " * 250,
        " ",
        " ",
        ". ",
        "!",
        ",",
        "\n",
        "。",
        "# ",
        "- ",
        "1.",
        "|",
        "```",
        '"',
        "...",
    ]
    for _ in range(300):
        text = "".join(generator.choices(tokens, k=generator.randrange(30)))
        size = generator.randrange(1, 40)
        whole = split_sentences(text)
        assert list(filter(str.isalnum, "".join(whole))) == list(filter(str.isalnum, text))
        assert all(len(sentence) <= MAX_SENTENCE_CHARACTERS for sentence in whole)
        assert split_sentences("", [text[at : at + size] for at in range(0, len(text), size)]) == whole


def test_the_limit_holds_for_text_that_comes_in_pieces():
    with pytest.raises(OmnibusError, match="100000"):
        split_sentences("", ["word " * 1000] * 21)


MARKDOWN = """# Trip plan
Take the **early train. It is**
the _fastest_ one, see [the time table](https://example.com/a.b).

1. Pack `snake_case` bags
2. Leave ~~late~~ early
- [x] Tickets<br>booked

> Don't forget &amp; relax

| Day | Town |
|-----|------|
| One | ![Old Bern](b.png) |

```python
print(done)
```
[note]: last words
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_markdown_loses_its_signs_and_none_of_its_words(line_end):
    text = MARKDOWN.replace("\n", line_end)
    expected = [
        "Trip plan",
        "Take the early train.",
        "It is the fastest one, see the time table.",
        "one. Pack snake_case bags",
        "two. Leave late early",
        "Tickets booked",
        "Don't forget and relax",
        "Day, Town",
        "One, Old Bern",
        "print(done)",
        "[note]: last words",
    ]
    assert split_sentences(text, language="en") == split_sentences("", pieces=text, language="en") == expected


def test_only_english_has_its_numbers_spelt_out_and_normalising_can_be_off():
    assert split_sentences("**3** Äpfel", language="de") == ["3 Äpfel"]
    assert split_sentences("**3** apples") == ["**3** apples"]


def test_no_text_breaks_the_normaliser_or_loses_its_words():
    generator = random.Random(0)
    signs = [
        *"$€£.,:/-%#*_|`[]()<>~ \n",
        "0",
        "1",
        "12",
        "99",
        "2024",
        "9" * 40,
        "٣",
        "²",
        "st",
        " pm",
        " km",
        " May ",
    ]
    for _ in range(2000):
        text = "".join(generator.choices(signs, k=generator.randrange(12)))
        assert "zebra" in " ".join(split_sentences(f"A {text} zebra", language="en")), text
