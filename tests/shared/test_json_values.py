import json
import random

import pytest

from omnibus import OmnibusError
from omnibus.protocol import json_values
from omnibus.protocol.json_values import MAX_DEPTH, MAX_TEXT_BYTES, MAX_VALUES, parse_json

CHARACTERS = 'au"\\/\n\0,:[{ é語😀\ud83d\ude00'
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices(CHARACTERS, k=rng.randrange(12)))

    match rng.randrange(3 if depth > 3 else 6):
        case 0:
            return rng.choice([None, True, -12, 2**64 - 1, 1.5e-7])
        case 1 | 2:
            return text()
        case 3:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {text(): random_value(rng, depth + 1) for _ in range(rng.randrange(4))}


async def test_a_document_read_in_chunks_is_what_the_standard_library_reads(monkeypatch):
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        monkeypatch.setattr(json_values, "_CHUNK_SIZE", rng.randrange(1, 20))
        document = json.dumps(
            [random_value(rng)], ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2])
        )
        if rng.random() < 0.4:
            at = rng.randrange(len(document) + 1)
            document = document[:at] + rng.choice(CHARACTERS) + document[at + rng.randrange(3) :]
        if rng.random() < 0.8:
            document = document.encode(rng.choice(ENCODINGS), "surrogatepass")
        try:
            expected = json.loads(document)
        except ValueError:
            refused += 1
            with pytest.raises(OmnibusError, match="not JSON"):
                await parse_json(document)
        else:
            assert await parse_json(document) == expected
    assert 500 < refused < 1500


@pytest.mark.parametrize("padding", [0, 100_000])
@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("9" * 5000, "not JSON"),
        ("[" * MAX_DEPTH + "]" * MAX_DEPTH, "nested 64 deep"),
        ("[" * 5000 + "]" * 5000, "nested 64 deep"),
    ],
    ids=lambda value: value[:12],
)
async def test_a_value_that_is_too_long_or_too_deep_is_refused(value, problem, padding):
    with pytest.raises(OmnibusError, match=problem):
        await parse_json(f'{{"a": {{"b": {value}}}}}' + " " * padding)


async def test_values_are_counted_only_outside_strings():
    assert len(await parse_json(json.dumps([1] * MAX_VALUES))) == MAX_VALUES
    batch = {"items": [{"input": "Hi.", "speaker_embedding": [0.5] * 2048}] * 32}
    assert await parse_json(json.dumps(batch)) == batch
    assert await parse_json(json.dumps(text := '",:[{' * MAX_VALUES)) == text
    for document in (json.dumps([1] * (MAX_VALUES + 1)), '""' * (MAX_VALUES + 1)):
        with pytest.raises(OmnibusError, match="70,000 keys and values"):
            await parse_json(document)


async def test_only_a_string_that_may_be_a_file_passes_the_limit_on_text():
    file = "a" * (MAX_TEXT_BYTES + 1)
    assert await parse_json(json.dumps([file, "😀"]) + " " * len(file)) == [file, "😀"]
    with pytest.raises(OmnibusError, match="4 MiB of text"):
        await parse_json(json.dumps([file + "😀"]))
