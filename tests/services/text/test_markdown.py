"""Stripping Markdown takes no sign that carries meaning."""

import pytest

from omnibus_services.text.markdown import strip_markdown


@pytest.mark.parametrize(
    "text",
    [
        r"So $x_1 * y_1 * z$, $\{a\}$, \(a_b\), \[x^2\] and $$a*b*c$$ hold.",
        "2*3*4 = 2**3 * 3, and a*b*c is 2*(a+1)*4",
        "2 ** 3",
        ">5 people",
        ">= 5",
        "> 5",
        "|x| = 3",
    ],
)
def test_maths_is_kept(text):
    assert strip_markdown(text) == text


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("It is $5, *good* at $6 or **$7**", "It is $5, good at $6 or $7"),
        ("**Step 1** 5 eggs, *a* b", "Step 1 5 eggs, a b"),
        ("> 5 people came", "5 people came"),
        (r"See \[1\]", "See [1]"),
        ("H<sub>2</sub>O, 10<sup>-3</sup>, 4<sup>th</sup>", "H2O, 10⁻³, 4th"),
        (r"\<b> and \*a", "<b> and *a"),
        ("|a|b|", "a, b"),
    ],
)
def test_markup_beside_such_signs_goes(written, plain):
    assert strip_markdown(written) == plain
