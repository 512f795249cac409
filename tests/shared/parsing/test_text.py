import pytest

from modelyard.parsing.text import decode

WESTERN = ["{}", "name: éé", "k: Ünï", '{"a":"café5€"}', "“Title” …\nleft;right", "{%- if x -%}<|im_start|>{{ y }}"]
OTHERS = ["name: 日本語 😀", '{"Ġ▁▁":1,"ĠĠĊ":2}', "# coding: latin-1\nname: модель"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_with_a_bom_reads_as_it_was_written(encoding):
    for text in WESTERN + OTHERS:
        assert decode(f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
def test_short_or_odd_text_without_a_bom_is_not_taken_for_another_encoding(encoding):
    for text in WESTERN + OTHERS * (encoding != "cp1252"):
        assert decode(f"a{text}".encode(encoding)) == f"a{text}"


def test_line_ends_become_lf_and_an_empty_file_is_empty_text():
    assert (decode(b"a\r\nb\rc\n"), decode(b"")) == ("a\nb\nc\n", "")


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0" * 8, b"caf\x81", "abc".encode("utf-16")[:-1]])
def test_what_is_not_text_is_refused(data):
    with pytest.raises(ValueError, match="not text"):
        decode(data)
