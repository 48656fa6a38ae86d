"""Text files read the same in each encoding that people save them in, or are refused."""

import pytest

from onnx_amp.errors import InputError
from onnx_amp.files import read_text
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import SUMMARY, Summariser


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1.png,发票号码\n2.png,北京市朝阳区\n", "gbk"),
        ("1.png,東京都\n2.png,請求書\n3.png,こんにちは\n", "cp932"),
        ("Café, très bon\nDéjà vu\n", "cp1252"),
        ("Größe 世界\n", "utf-16"),
        ("§¶†‡ ©® ∑∫√ Ã©\n", "utf-8"),
        ("Größe 世界\n", "utf-8-sig"),
        ("", "utf-8"),
    ],
)
def test_a_file_reads_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "a.txt", exact=True) == text


def test_samples_that_read_two_ways_are_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes("a.png,猫\nb.png,犬\n".encode("cp932"))
    with pytest.raises(InputError, match=r"may be in .*Shift JIS.*Save it as UTF-8"):
        open_samples(tmp_path / "a.txt", SUMMARY, preprocessor=Summariser("text"))


@pytest.mark.parametrize("data", [b"a\0b\0", bytes(range(256))])
def test_a_binary_file_is_refused(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "a.txt")
