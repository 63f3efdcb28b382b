"""What marks, SSML, a text's structure and a lexicon turn a text into, however the text arrives."""

import pytest

from omnibus import OmnibusError
from omnibus.marks import Pause, lasting_marks
from omnibus.protocol.frames import Input
from omnibus_services.text.lexicon import Lexicon
from omnibus_services.text.stream import TextStream
from omnibus_services.text.words import spoken_text, timed_words


async def parts_of(text, by_character=False, lexicon=None, language="en", size=0, **options):
    pieces = [*(Input(text=character) for character in text), Input(last=True)][::-1]

    async def next_input():
        return pieces.pop()

    stream = TextStream(*(("", next_input) if by_character else (text, None)), language, **options)
    stream.normalizer.lexicon = Lexicon(lexicon or {})
    return [part async for part in stream.parts(size)]


async def script_of(text, **options):
    """Return each pause's seconds and each sentence, with its style and its IPA written in."""

    def describe(style, part):
        if isinstance(part, Pause):
            return round(part.seconds, 3)
        said = "".join(f"/{word.ipa}/" if word.ipa else word.spoken for word in part).strip()
        return f"{style.voice or ''}*{style.rate:g}: {said}".removeprefix("*1: ")

    whole = [describe(*part) for part in await parts_of(text, **options)]
    streamed = [describe(*part) for part in await parts_of(text, by_character=True, **options)]
    assert streamed == whole
    return whole


PLAIN = {
    "One. Two.\n\nThree.": ["One.", "Two.", 0.6, "Three."],
    "One.\r\n\r\n\r\nTwo.": ["One.", 0.6, "Two."],
    "一。\n\n二。": ["一。", 0.6, "二。"],
    "## Part A. Birds\nThey sing.": ["Part A. Birds", 0.8, "They sing."],
    "Birds\n=====\n\nThey sing.": ["Birds", 0.8, "They sing."],
    "Gone.\n\n* * *\n\nLater.": ["Gone.", 0.6, 0.8, "Later."],
    "Gone.\n\n---\n\nLater.": ["Gone.", 0.6, 0.8, "Later."],
    "- eggs\n- milk.\n- tea": ["eggs", 0.3, "milk.", "tea", 0.3],
    "---\n\nFirst.": ["First."],
    "A line\nthat wraps.\x1eNext.": ["A line that wraps.", "Next."],
    "Wait [pause:1.5s] now.": ["Wait", 1.5, "now."],
    "[PAUSE: 250 ms]Go.[pause:2]": [0.25, "Go.", 2],
    "Go. [pause:1s]\n\nOn.": ["Go.", 1, "On."],
    "**Very [pause:1s] bold** words.": ["Very", 1, "bold words."],
    "He left [pause: she sighs] again.": ["He left [pause: she sighs] again."],
    "Say [voice:bob] or [rate:fast].": ["Say [voice:bob] or [rate:fast]."],
    "In *[Worcester](/ˈwʊs.tə(r)/)*, rain.": ["In /ˈwʊs.tə(r)/, rain."],
    "[Yahoo! Inc](/jɑːˈhuː. ɪŋk/) fell.": ["/jɑːˈhuː. ɪŋk/ fell."],
    "I [read](/red/) it.": ["I /red/ it."],
    "See [docs](/docs/), [our blog](/blog/) and [this](/über/).": ["See docs, our blog and this."],
    "[here](/help/), [Home](/en/), [post](/blog/), [Shop](/men's/)": ["here, Home, post, Shop"],
    "[Pause: 2 beats] Go [pause:2 seconds], then.": ["[Pause: 2 beats] Go,", 2, "then."],
    "[pause:1s]# Title\n\nText": [1, "Title", 0.8, "Text"],
    "The [W3C](say:web consortium) met.": ["The web consortium met."],
}


@pytest.mark.parametrize("text", PLAIN)
async def test_structure_and_marks(text):
    language = "zh" if "。" in text else "und"
    assert await script_of(text, language=language) == PLAIN[text]


async def test_a_scene_break_that_is_sent_alone_is_a_pause():
    assert [part.seconds for _, part in await parts_of("***\n\n")] == [1.4]


async def test_a_voice_resets_the_rate_and_an_empty_one_is_the_requests_own():
    text = "One [rate:1.5]two. [Voice: a(2)+b. C] Three. [rate:.5]Four [voice:] five."
    script = ["One", "*1.5: two.", "a(2)+b. C*1: Three.", "a(2)+b. C*0.5: Four", "five."]
    assert await script_of(text, voice_marks=True) == script
    assert lasting_marks("[rate:2] a [voice:b] c [rate:3] d [rate:4] [pause:1s]") == "[voice:b][rate:4]"
    assert lasting_marks("[rate:2] a [voice:b] c") == "[voice:b]"


async def test_a_sentence_that_fits_no_segment_keeps_its_voice():
    parts = await parts_of("[voice:a]One two. Three four.[voice:b] Go.", voice_marks=True, size=16)
    said = [(style.voice, spoken_text(words)) for style, words in parts]
    assert said == [("a", "One two."), ("a", "Three four."), ("b", "Go.")]


async def test_the_marks_that_a_socket_repeats_leave_markdown_its_meaning():
    async def said(text):
        return [
            p.seconds if isinstance(p, Pause) else spoken_text(p)
            for _, p in await parts_of(text, voice_marks=True)
        ]

    for text in ("# Title\n\n", "> quoted", "- eggs", "***\n\n"):
        assert await said(f"[voice:a][rate:2]{text}") == await said(text)


async def test_the_words_before_a_mark_say_how_to_read_a_number():
    assert await script_of("Your PIN is [pause:1s] 1984.") == ["Your PIN is", 1, "one nine eight four."]
    assert await script_of("Take 1 [pause:1s] 000") == ["Take one", 1, "zero zero zero"]


async def test_a_lexicon_spoils_no_reading():
    text, lexicon = "Don won't pay $5 million; don't mail bob@nginx.com.", {"million": "x", "nginx": "y"}
    (plain,) = await script_of(text)
    assert await script_of(text, lexicon=lexicon | {"don": "Donald"}) == [plain.replace("Don ", "Donald ")]


async def test_a_models_own_tags_stay_its_own():
    tags = r"\[pause [\d.]+s\]|\[pause:long\]|\[pause:9s\]"
    assert await script_of("A [pause 2s] b [pause:9s] c [pause:1s] d", tags=tags) == [
        "A [pause 2s] b [pause:9s] c",
        1,
        "d",
    ]


async def test_a_mark_is_whole_where_a_long_sentence_is_cut():
    for length in range(180, 200):
        script = await script_of("o " * length + "[two words](say:a, b, c) " + "o " * 20, language=None)
        assert "a, b, c" in " ".join(script)
        assert "(" not in " ".join(script)


SSML = {
    '\ufeff<?xml version="1.0" encoding="ISO-8859-1"?>\n<speak>Café &amp;\n\n   tea</speak>': ["Café & tea"],
    'A<break time="300ms"/>b<break strength="x-strong"/>c<break/>d': ["A", 0.3, "b", 1.5, "c", 0.5, "d"],
    "<speak><p><s>One</s><s>two</s></p><p>Three</p></speak>": ["One", "two", 0.6, "Three", 0.6],
    '<prosody rate="+50%">A <voice name="v">b <prosody rate="x-slow">c</prosody></voice> d</prosody> e': [
        *("*1.5: A", "v*1.5: b", "v*0.75: c", "*1.5: d", "e"),
    ],
    'Is it <prosody rate="95%">true</prosody>? <voice name="v">Yes</voice>.': [
        "Is it",
        "*0.95: true?",
        "v*1: Yes.",
    ],
    'A <phoneme ph="tomato">tomato</phoneme>.': ["A /tomato/."],
    '<sub alias="iron (cast), 9%">Fe <b>x</b></sub> rusts': ["iron (cast), 9% rusts"],
    '<audio src="a.wav"><desc>Dog <break/></desc>Woof</audio> <a:b>now</a:b><!-- no -->': ["Woof now"],
}


@pytest.mark.parametrize("ssml", SSML)
async def test_ssml(ssml):
    assert await script_of(ssml, language="und", ssml=True, voice_marks=True) == SSML[ssml]


@pytest.mark.parametrize(
    ("attributes", "text", "spoken"),
    [
        ('"digits"', "1984", "one nine eight four"),
        ('"cardinal"', "1984", "one thousand nine hundred eighty-four"),
        ('"ordinal"', "21", "twenty-first"),
        ('"telephone"', "555-12", "five five five, one two"),
        ('"date" format="dmy"', "3/4/2021", "April third, twenty twenty-one"),
        ('"digits"', "-12.5", "minus one two point five"),
        ('"telephone"', "+44 20", "plus four four, two zero"),
        ('"date" format="mdy"', "12/25/98", "December twenty-fifth, ninety-eight"),
        ('"currency"', "$5", "five dollars"),
    ],
)
async def test_say_as(attributes, text, spoken):
    assert await script_of(f"<say-as interpret-as={attributes}>{text}</say-as>", ssml=True) == [spoken]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("<speak>Q&A</speak>", "line 1, column 11"),
        ("<speak>Open", "mismatched tag"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><speak>&b;</speak>', "DOCTYPE"),
        ("<a>" * 11 + "</a>" * 11, "10 deep"),
        ('<break time="61s"/>', "60 s"),
        ('<break strength="huge"/>', "x-strong"),
        ('<prosody rate="quick">a</prosody>', "120%"),
        ('<phoneme alphabet="x-sampa" ph="a">a</phoneme>', "IPA"),
        ("<sub>a</sub>", "alias"),
        (f'<sub alias="a">{"b" * 101}</sub>', "100 characters"),
        ("[pause:-1s]", "1.5s"),
        ("[pause:60s]" * 61, "3600 s"),
        ("[rate:fast] a", "rate:1.2"),
    ],
)
async def test_a_bad_mark_is_refused(text, named):
    with pytest.raises(OmnibusError) as refusal:
        await parts_of(text, ssml=True, voice_marks=True)
    assert (refusal.value.status, refusal.value.param) == (400, "input")
    assert named in refusal.value.message


async def test_a_lexicon_takes_whole_words_and_the_longest_entry():
    lexicon = {"nginx": "engine X", "US": "/juːɛs/", "C++": "see plus plus", "new york": "big apple"}
    lexicon |= {"new": "novel", "重庆": "虫庆"}
    text = "NGINX, nginxes, us, US's C++ in New York is new. 在重庆市 [nginx](say:mine)"
    assert await script_of(text, lexicon=lexicon, language="und") == [
        "engine X, nginxes, us, /juːɛs/'s see plus plus in big apple is novel.",
        "在虫庆市 mine",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It costs **$30**, or 5 kg.", ["It", "costs", "$30,", "or", "5", "kg."]),
        ('Try "[Worcester](/ˈwʊstə/)" — now', ["Try", '"Worcester" —', "now"]),
        ("[Bo](/bəʊ/)'s [W3C](say:web group) <tag> one", ["Bo's", "W3C", "one"]),
        ("Il dit « oui » !", ["Il", "dit", "« oui » !"]),
        ("你好，世界。", ["你", "好，", "世", "界。"]),
    ],
)
async def test_words_are_timed_as_they_are_written(text, words):
    ((_, sentence),) = await parts_of(text, tags="<tag>")
    spans = [(at, at + 1) if any(map(str.isalnum, word.spoken)) else None for at, word in enumerate(sentence)]
    assert [word["word"] for word in timed_words(sentence, spans).words] == words
