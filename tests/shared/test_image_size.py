import pytest
from pydantic import ValidationError

from omnibus import ImageRequest
from omnibus.protocol.requests.decoders import ImageDecodingFields


@pytest.mark.parametrize(
    ("schema", "size", "stored", "parsed"),
    [
        (ImageRequest, "AUTO", "auto", None),
        (ImageRequest, "999999999X8", "999999999x8", (999_999_999, 8)),
        (ImageDecodingFields, "AUTO", None, None),
        (ImageDecodingFields, "2048X8", "2048x8", (2048, 8)),
    ],
)
def test_a_size_is_read_in_any_case(schema, size, stored, parsed):
    request = schema(prompt="A cat.", size=size)
    assert request.size == stored
    assert request.dimensions == parsed


@pytest.mark.parametrize("size", ["", "8", "0x8", "08x8", "8x8x8", "8x8\n", "1000000000x8"])
@pytest.mark.parametrize(("schema", "advice"), [(ImageRequest, "512x512"), (ImageDecodingFields, "768x768")])
def test_a_malformed_size_is_refused_with_advice(schema, advice, size):
    with pytest.raises(ValidationError, match=advice):
        schema(prompt="A cat.", size=size)


def test_the_image_decoder_limits_each_side():
    with pytest.raises(ValidationError, match="at most 2048"):
        ImageDecodingFields(size="8x2049")
