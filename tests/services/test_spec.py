import pytest
from pydantic import BaseModel, model_validator

from omnibus.errors import SetupError
from omnibus_services.spec import read_settings


class Range(BaseModel):
    low: int = 0
    high: int = 1

    @model_validator(mode="after")
    def _check_order(self):
        if self.low > self.high:
            raise ValueError("low is above high")
        return self


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"low": "x"}, "^stack.toml: low: Input should be a valid integer"),
        ({"low": 2}, "^stack.toml: Value error, low is above high.$"),
    ],
    ids=["one field", "the whole table"],
)
def test_a_bad_setting_is_a_setup_error_that_says_where(table, message):
    with pytest.raises(SetupError, match=message):
        read_settings(Range, table, "stack.toml")
