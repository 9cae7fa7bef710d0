import gzip
import json
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8gate.conf.workload import TokensConfig
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.data import windows
from fp8gate.stages.training.data.corpus import python_source, text_corpus
from fp8gate.stages.training.data.documents import read_documents
from fp8gate.stages.training.data.sources import open_source
from fp8gate.stages.training.data.token_files import token_corpus
from fp8gate.validation.errors import CannotJudge

TEXTS = [f"Document {number}, naïve\nand its second line {number**2}\n" for number in range(60)]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TOKENS = np.random.default_rng(0).zipf(1.2, 20_000) % 50_000


def joined(runs):
    return np.concatenate(runs).tolist()


def tokens_in(path, **settings):
    corpus = token_corpus(
        TokensConfig(**{"kind": "tokens", "path": str(path), "dtype": None, "vocabulary": None} | settings)
    )
    return corpus, joined(corpus.train) + joined(corpus.held_out)


def test_whole_documents_are_held_out_and_a_copy_cannot_leak():
    corpus = text_corpus(text.encode() for text in TEXTS * 2)
    train, held_out = (bytes(joined(part)).decode() for part in (corpus.train, corpus.held_out))
    assert all((text in train) != (text in held_out) for text in TEXTS)
    assert sum(text in held_out for text in TEXTS) == 3
    assert text_corpus(text.encode() for text in reversed(TEXTS)).digest == corpus.digest
    assert text_corpus(text.encode() for text in TEXTS[1:]).digest != corpus.digest


def test_the_embedded_corpus_grows_into_torch_only_when_it_must():
    library = python_source(1)
    assert any(b"def namedtuple" in text for text in library)
    assert not any(b"class AdamW" in text for text in library)
    assert any(b"class AdamW" in text for text in python_source(sum(map(len, library))))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("A.JSONL", LINES.replace('"text"', '"Text"').replace("}\n", "}\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
    ],
)
def test_json_lines_however_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_documents(tmp_path / name, "text") == [text.encode() for text in TEXTS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_however_saved(tmp_path, encoding):
    (tmp_path / "a.txt").write_text(TEXTS[0], encoding, newline="\r\n")
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    assert read_documents(tmp_path, "text") == [TEXTS[0].encode()]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS, "id": range(60)}), tmp_path / "a.parquet")
    assert read_documents(tmp_path, "body") == [text.encode() for text in TEXTS]
    with pytest.raises(CannotJudge, match="no field 'text', only body, id"):
        read_documents(tmp_path, "text")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2, is not utf-8"),
        ("a.txt", b"PK\3\4\0\0", "NUL bytes"),
        ("a.txt.gz", gzip.compress(b"x" * 999)[:-9], "gzip data is damaged"),
        ("a.jsonl.gz", gzip.compress(b"\n" * 2**21), "blank lines"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": [1, 2]}', "holds list, not text"),
        ("a.jsonl", b"[" * 100_000, "not JSON"),
        ("a.parquet", b"PAR1 and no more", "cannot read"),
        ("a.bin", b"\1\2", "use data=tokens"),
    ],
    ids=range(9),
)
def test_bad_text_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CannotJudge, match=message):
        read_documents(tmp_path, "text")


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_flat_token_files_are_mapped_at_their_own_width(tmp_path, dtype):
    TOKENS.astype(dtype).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", TOKENS.astype(dtype).reshape(100, -1))
    for name in ("a.bin", "b.npy", "."):
        corpus, tokens = tokens_in(tmp_path / name)
        assert tokens == TOKENS.tolist()
        assert isinstance(corpus.train[0], np.memmap)
        assert corpus.vocabulary > TOKENS.max()


def test_a_file_of_bytes_is_not_taken_for_wider_tokens(tmp_path):
    (tmp_path / "a.bin").write_bytes(text := LINES.encode()[:3000])
    with pytest.raises(CannotJudge, match=r"data\.dtype"):
        tokens_in(tmp_path / "a.bin")
    assert tokens_in(tmp_path / "a.bin", dtype="uint8")[1] == list(text)


def test_megatrons_index_gives_the_dtype_and_shows_a_cut_file(tmp_path):
    lengths = np.array([5000, 15_000], dtype="<i4")
    offsets, documents = np.array([0, 20_000], dtype="<i8"), np.arange(3, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<Q", 1) + b"\4" + struct.pack("<QQ", 2, 3)
    (tmp_path / "web.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + documents.tobytes())
    TOKENS.astype("<i4").tofile(tmp_path / "web.bin")
    assert all(tokens_in(tmp_path / name)[1] == TOKENS.tolist() for name in ("web", "web.idx", "web.bin", "."))
    TOKENS[:-1].astype("<i4").tofile(tmp_path / "web.bin")
    with pytest.raises(CannotJudge, match="19,999 of the 20,000"):
        tokens_in(tmp_path / "web")


def test_llm_cs_header_is_not_read_as_tokens(tmp_path):
    header = np.array([20240520, 1, len(TOKENS)] + [0] * 253, dtype="<i4")
    (tmp_path / "a.bin").write_bytes(header.tobytes() + TOKENS.astype("<u2").tobytes())
    assert tokens_in(tmp_path / "a.bin")[1] == TOKENS.tolist()
    with pytest.raises(CannotJudge, match="holds tokens from"):
        tokens_in(tmp_path / "a.bin", vocabulary=1000)


def test_arrays_that_hold_no_tokens_are_refused(tmp_path):
    for array in (np.ones(9), np.array([{}])):
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(CannotJudge, match="cannot read tokens"):
            tokens_in(tmp_path / "a.npy")


@given(st.integers(2, 300), st.integers(0, 99), st.booleans())
def test_an_epoch_holds_every_example_once(count, seed, by_stride):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "LARGEST_SHUFFLE", 0 if by_stride else count)
        assert sorted(map(windows._order.__wrapped__(count, seed, 0), range(count))) == list(range(count))


def test_batches_depend_on_the_seed_alone_and_never_meet_the_held_out_ones(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(30_000))
    batches = open_source(load_config(["data=tokens", f"data.path={tmp_path}"])).batches
    assert torch.equal(batches.train(1, 7), batches.train(1, 7))
    assert not torch.equal(batches.train(1, 7), batches.train(2, 7))
    trained = torch.cat([batches.train(1, step) for step in range(150)])
    assert (trained.diff() == 1).all()
    assert trained.max() < torch.cat(list(batches.held_out())).min()


def test_too_little_data_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("short")
    with pytest.raises(CannotJudge, match="too short"):
        open_source(load_config(["data=text", f"data.path={tmp_path}"]))
