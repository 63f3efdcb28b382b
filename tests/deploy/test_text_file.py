import pytest

from omnibus_deploy.cli.text_file import read_text_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_read_in_any_common_encoding(tmp_path, encoding):
    text = "“It’s a fine café,” she said — and the\r\nwaiter, who was naïve, agreed with her.\r\n" * 5
    (tmp_path / "book.txt").write_bytes(text.encode(encoding))
    assert read_text_file(tmp_path / "book.txt") == text.replace("\r\n", "\n")
