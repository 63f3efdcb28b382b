"""`say --file` speaks a document's text, and nothing else, or says why it cannot."""

import io
import random
import re
import zipfile

import pytest
from markdown_it import MarkdownIt

from omnibus.errors import SetupError
from omnibus_deploy.cli.text_file import MAX_TEXT_BYTES, decode_text_file, read_text_file

RUSSIAN = "Вчера вечером мы долго гуляли по городу и говорили о книгах."


@pytest.fixture
def read(tmp_path):
    def read(content, name="book.txt", encoding=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_text_file(tmp_path / name, encoding)

    return read


def archive(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as opened:
        for name, content in files.items():
            opened.writestr(name, content)
    return file.getvalue()


def chapter(body):
    head = '<head><title/><link rel="stylesheet" href="../a.css"/><script src="a.js"/></head>'
    return f'<?xml version="1.0"?><html xmlns="http://www.w3.org/1999/xhtml">{head}<body>{body}</body></html>'


def epub(changes=(), spine="nav toc one notes two", method=zipfile.ZIP_DEFLATED):
    items = "".join(
        f'<item id="{name}" href="text/{name}%20a.xhtml" properties="{name}" '
        'media-type="application/xhtml+xml"/>'
        for name in ("two", "one", "nav", "toc", "notes")
    )
    references = "".join(
        f'<itemref idref="{name}" linear="{"no" if name == "notes" else "yes"}"/>' for name in spine.split()
    )
    files = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
        '<rootfiles><rootfile full-path="OPS/a.opf"/></rootfiles></container>',
        "OPS/a.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest>'
        f"<spine>{references}</spine>"
        '<guide><reference type="toc" href="text/toc%20a.xhtml"/></guide></package>',
        "OPS/a.css": ".page { display: none }",
        "OPS/text/two a.xhtml": chapter('<h1>Two</h1><p><span epub:type="pagebreak">7</span>It cost £5.</p>'),
        "OPS/text/one a.xhtml": chapter('<h1>One</h1><p><a class="page"/>Zoë<b class="page">6</b> left.</p>'),
    } | {f"OPS/text/{name} a.xhtml": chapter("Not spoken") for name in ("nav", "toc", "notes")}
    return archive(files | dict(changes), method)


def encrypting(name):
    reference = f'<CipherReference xmlns="http://www.w3.org/2001/04/xmlenc#" URI="{name}"/>'
    return {"META-INF/encryption.xml": f"<encryption>{reference}</encryption>"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_text_file_is_read_in_any_common_encoding(read, encoding):
    text = "“It’s a fine café,” she said — and the\r\nwaiter, who was naïve, agreed with her.\r\n" * 5
    assert read(text.encode(encoding)) == text.replace("\r\n", "\n")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in ("£5", "It costs £5.", "Pay £5 now!", "That is €20, please.")),
        *((text, "cp1252") for text in ("It’s fine.", "Add ½ cup.", "It is 20°C.", "Schöne Grüße aus Köln")),
        ("The quick brown fox jumps over the lazy dog. " * 9000 + "It costs £5.", "cp1252"),
        *((text, "cp1252") for text in ("£5 – £10", "The room is 3 × 4 metres.", "Die Größe ist 5 µm.")),
        *((text, "cp1252") for text in ("Non è così.", "£5\n", "5 µm", "© 2020")),
        *(
            ("今日はとても良い天気ですね。散歩に行きましょう。", encoding)
            for encoding in ("shift_jis", "euc-jp")
        ),
        ("今天天气很好，我们一起去公园散步吧。", "gbk"),
        ("今天天氣很好，我們一起去公園散步吧。", "big5"),
        ("오늘은 날씨가 정말 좋네요. 산책하러 갑시다.", "euc-kr"),
    ],
    ids=lambda value: value[:20],
)
def test_a_legacy_encoding_is_found_and_named(read, capsys, text, encoding):
    assert read(text.encode(encoding)) == text
    assert "--encoding" in capsys.readouterr().err


def test_an_encoding_can_be_given(read):
    assert read("Łódź".encode("cp1250"), encoding="cp1250") == "Łódź"
    assert read(RUSSIAN.encode("cp1251"), encoding="cp1251") == RUSSIAN
    assert read("BMW makes cars.", encoding="utf-8") == "BMW makes cars."
    with pytest.raises(SetupError, match="--encoding: klingon is unknown"):
        read("a", encoding="klingon")


@pytest.mark.parametrize(
    "front",
    [
        "---\ntitle: A\ntags:\n- b\n\n# c\nmore: |\n  d\n---",
        "---\r\na: 1\r\n...",
        '+++\na = "b"\n+++',
        "---\ntítulo: Hola\nog:image: x.png\n---",
        "---\nlast modified at: 2020\n---",
        "---\nTitle: A\nBy: B\n---",
        "---\ntitle: Why?\n---",
    ],
)
def test_front_matter_is_dropped(read, front):
    assert read(f"\ufeff{front}\nOne.\n\n---\n\nTwo.", "a.md") == "\nOne.\n\n---\n\nTwo."


@pytest.mark.parametrize(
    "text",
    [
        "---\nOne.\n---\nTwo.",
        "---\nNote: one.\n\nIt was late.\n\n---\n",
        "---\nNote: he had left.\n\nAnna: Where?\n\n---\nBody",
        "---\nANNA: Well\nOld Tom: No\n---\n",
        "---\nme: where?\nyou: here\n---\n",
        "+++\nIt was late.\n+++\n",
        "```html\n<p>One</p>\n```\n\n    <p>Two</p>\n\nUse `<br>`  or \\<br>.",
        "Dear <name>, put <title> here.\n\n<address>\n\nEnd",
        "<laughter>\nHa <strong>ha</strong></laughter>",
        "If a<b and c>d, <!-- stays open",
    ],
)
def test_other_markdown_is_left_as_it_is(read, text):
    assert read(text, "a.md") == text


KEPT = "**a** < b `<i>` <https://a.org?b&copy=1> <name> <|speaker:1|> <laughter> <going|G OW1> [pause:1s]"


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ('# T\n<!-- to\n\ndo -->\n<script>var x=1;</script>\n<p align="center">Hi</p>', ["# T", "Hi"]),
        ("<div><p>Hello</p><script>var x=1</script></div>", ["Hello"]),
        ("<div>\n\n    <h2>One</h2>\n<script>\na()\n\nb()\n</script>\n</div>\n\nTwo", ["## One", "Two"]),
        (
            '- <b>One</b><!-- no --> <a href="a">two</a>\n- H<sub>2</sub>O\nis wet',
            ["- One two\n- H2O\nis wet"],
        ),
        ("<details>\n<summary>A</summary>\n\n```\n<p>\n```\n\n</details>", ["A", "```\n<p>\n```"]),
        (f"<p>{KEPT}</p>\n\n<i>So</i> {KEPT}", [KEPT, f"So {KEPT}"]),
    ],
    ids=range(6),
)
def test_only_the_text_of_html_in_markdown_is_kept(read, text, blocks):
    assert re.split(r"\n\n+", read(text).strip()) == blocks


@pytest.mark.parametrize(
    ("math", "latex"),
    [
        (
            "<math><semantics><mi>no</mi>"
            '<annotation encoding="application/x-tex">a_1 *\n\nb</annotation></semantics></math>',
            "a_1 * b",
        ),
        ('<math alttext="x^2"><mi>no</mi></math>', "x^2"),
        ('<math alttext="equation"><mfrac> <mn>1</mn> <mn>2</mn> </mfrac></math>', r"\frac{1}{2}"),
        ("<m:math><m:msub><m:mi>x</m:mi><m:mn>1</m:mn></m:msub></m:math>", "x_{1}"),
        (
            "<math><msqrt><msup><mi>x</mi><mn>2</mn></msup><mo>+</mo><mn>1</mn></msqrt></math>",
            r"\sqrt{x^{2}+1}",
        ),
        ("<math><mroot><mn>8</mn><mn>3</mn></mroot></math>", r"\sqrt[3]{8}"),
        ("<math>" + "<mrow>" * 3000 + "<mn>1</mn></math>", "1"),
    ],
    ids=range(7),
)
def test_mathml_becomes_latex(read, math, latex):
    book = epub({"OPS/text/one a.xhtml": chapter(f"<p>A_ {math} *</p>")}, spine="one")
    assert read(book) == rf"A\_ \({latex}\) \*"


def test_ssml_keeps_its_markup(tmp_path):
    text = '<?xml version="1.0"?><speak>One<break/></speak>'
    (tmp_path / "a.ssml").write_text(text)
    assert decode_text_file(tmp_path / "a.ssml") == text


@pytest.mark.parametrize(
    ("html", "markdown"),
    [
        (
            "<h2>A <i>long</i><br>title<a>¶</a></h2><p>One\n\n  t<b>w</b>o<p>3 &lt; 4<hr>End",
            "## A long title|One two|3 < 4|***|End",
        ),
        ("<h1></h1><p>One</p><p>* * *</p>Two<br>three<br> <br>Four", "One|***|Two\nthree|Four"),
        ("<nav>No</nav><script>no()</script><style>p{}</style><!-- no --><template>No</template>Yes", "Yes"),
        ('<p hidden>No<p style="color: red; DISPLAY : none">No<p aria-hidden="true">No<p>Yes', "Yes"),
        (
            "<style>body, .a { display: none } .a.b { display: block } @media print { p { display: none } }"
            'p:-x-odd { display: none }</style><p class="a">No<p class="a b">Yes<p>Too',
            "Yes|Too",
        ),
        ('<ol start="3"><li><p>One<li>Two</ol><ul><li>Three</ul>', "3. One|4. Two|Three"),
        ("<table><tr><th>Tea<td><td>£5<tr><td>Jam<td>£2</table>", "Tea, £5|Jam, £2"),
        ('10<sup>-23</sup>, 4<sup>th</sup><sup><a href="#n">1</a></sup>', "10⁻²³, 4th"),
        ('<img alt="O">nce<img alt="A cat"> to&shy;day <ruby>日<rt>ひ</rt></ruby>', "Once today 日"),
        ("<pre>One\ntwo\n\nThree</pre>", "One\ntwo|Three"),
        ("<span>" * 5000 + "Deep", "Deep"),
        ("It cost [pause:1s] more", r"It cost [pause\:1s] more"),
    ],
    ids=range(12),
)
def test_html_is_read_as_its_text(read, html, markdown):
    expected = markdown.replace("|", "\n\n")
    assert read(html, "a.HTM") == read(f"<!-- a -->\n<!DOCTYPE html><title>No</title>{html}") == expected


def test_no_text_of_a_page_is_taken_for_markdown(read):
    pieces = [*"*_`~#>-+=\\[]()!& a", "&lt;b>", "&amp;amp;", "**", "](", "```", "# ", "- "]
    generator = random.Random(0)
    texts = ["".join(generator.choices(pieces, k=6)) + "z" for _ in range(500)]
    blocks = read("".join(f"<p>{text}" for text in texts), "a.html").split("\n\n")
    for text, block in zip(texts, blocks, strict=True):
        opening, inline, _ = MarkdownIt().enable("strikethrough").parse(block)
        assert (opening.tag, [child.type for child in inline.children]) == ("p", ["text"])
        assert inline.children[0].content.split() == text.replace("&lt;", "<").replace("&amp;", "&").split()


@pytest.mark.parametrize("name", ["a.epub", "download"])
def test_an_epub_is_read_in_the_order_of_its_spine(read, name):
    assert read(epub(encrypting("OPS/a.otf")), name) == "# One\n\nZoë left.\n\n# Two\n\nIt cost £5."


@pytest.mark.parametrize(
    ("content", "name", "says"),
    [
        (r"{\rtf1\ansi Hello}", "a.txt", "Save it as plain text"),
        (r"{\rtf1\ansi Hello}", "a.html", "Save it as plain text"),
        ("Hello", "a.RTF", "Save it as plain text"),
        ("%PDF-1.4\n1 0 obj", "a.txt", "Save it as plain text"),
        ('<?xml version="1.0"?><FictionBook/>', "a.xml", "Save it as plain text"),
        (random.Random(0).randbytes(999), "a.txt", "Save it as plain text"),
        ("BMW makes cars.", "a.txt", "give --encoding"),
        (archive({"word/document.xml": "<a/>"}), "a.txt", "office document"),
        (epub(encrypting("OPS/text/two%20a.xhtml")), "a.epub", "DRM"),
        (epub()[:-99], "a.epub", "damaged"),
        (epub(spine="one missing"), "a.epub", "damaged"),
        (epub({"OPS/a.opf": "<package"}), "a.epub", "damaged"),
        (epub(method=zipfile.ZIP_BZIP2), "a.epub", "damaged"),
        (epub(spine="nav"), "a.epub", "no text"),
        ("<script>draw()</script>", "a.html", "no text"),
    ],
    ids=range(15),
)
def test_what_is_not_read_is_refused(read, content, name, says):
    with pytest.raises(SetupError, match=says):
        read(content, name)


def test_the_size_of_the_text_is_limited(read):
    text = " " * (MAX_TEXT_BYTES + 1)
    for content in (text, epub({"OPS/text/one a.xhtml": text})):
        with pytest.raises(SetupError, match="over 32 MiB"):
            read(content)
