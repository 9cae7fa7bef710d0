import gzip

import pytest

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.text_files import MIB, TooLarge, as_text, open_unpacked


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_is_the_same_however_it_is_saved(tmp_path, encoding, pack):
    (tmp_path / "file").write_bytes(pack("step\r\ncafé\r€\n".encode(encoding)))
    with open_unpacked(tmp_path / "file", MIB) as stream:
        assert as_text(stream).read() == "step\ncafé\n€\n"


@pytest.mark.parametrize(
    ("line", "size", "cause"),
    [
        (b"\n", 2, "blank lines"),
        (b"\r\n", 2, "blank lines"),
        (b" \n", 2, "blank lines"),
        (b"       \n", 2, "blank lines"),
        (b"waiting\n", 17, "200 times"),
    ],
)
def test_a_gzip_of_nothing_is_refused_before_it_is_parsed(tmp_path, line, size, cause):
    (tmp_path / "file").write_bytes(gzip.compress(b"step 1 loss 3\n" + line * (size * MIB // len(line))))
    with pytest.raises(CannotJudge, match=cause), open_unpacked(tmp_path / "file", 4096 * MIB):
        pytest.fail("it was opened")


def test_the_limit_counts_unpacked_bytes(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(bytes(MIB + 1)))
    with pytest.raises(TooLarge, match="1 MiB"), open_unpacked(tmp_path / "file", MIB):
        pytest.fail("it was opened")
