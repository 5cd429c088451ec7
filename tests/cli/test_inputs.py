import pytest

from headrace.cli.inputs import read_text, read_tokens
from headrace.errors import HeadraceError
from headrace.sizes import format_size, parse_size

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[(text, 12 * GIB) for text in ("12G", "12 GiB", "12gb", " 12Gi ", "12\u00a0GB", "12288 MiB", "12884901888")],
        *[(text, 23 * GIB // 2) for text in ("11.5GiB", "11,5 GB")],
        (".5k", 512),
        ("0", 0),
        ("1B", 1),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "12", "11.5", "-1G", "G", "12 gigs", "1,024MiB", "nan", "1e9", "12GiB 3"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(HeadraceError, match="GiB"):
        parse_size(text)


def test_sizes_for_reading():
    assert [format_size(n) for n in (0, 1536, GIB - 1, 23 * GIB // 2)] == ["0 B", "1.5 KiB", "1.0 GiB", "11.5 GiB"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(tmp_path, encoding, ending):
    path = tmp_path / "file"
    path.write_text("Größe?\n\n  水車\n", encoding, newline=ending)
    assert read_text(path) == "Größe?\n\n  水車"
    for text in ("[\n 1,\n 20\n]\n", "1\n20\n", "1, 20"):
        path.write_text(text, encoding, newline=ending)
        assert read_tokens(path) == [1, 20]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("ok\nGröße".encode("cp1252"), r"not UTF-8 or UTF-16 text \(see line 2\)"),
        (bytes(64), "not text"),
        (b"", "no token ids"),
        (b"[1, 2", "not a list of token ids"),
        (b"hello", "not a list of token ids"),
        (b'{"ids": [1]}', "JSON object"),
        (b"[1, 2.5]", "item 2 is 2.5"),
        (b"[true]", "item 1 is true"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, data, message):
    (path := tmp_path / "ids.json").write_bytes(data)
    with pytest.raises(HeadraceError, match=f"ids.json.*{message}"):
        read_tokens(path)
