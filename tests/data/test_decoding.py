import bz2
import gzip
import json
import lzma
import re
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mechfourier as mf
from mechfourier.data import decoding
from mechfourier.data.texts import stream_texts
from tests import tiny
from tests.data.saving import saved

LINES = st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf", "Z"]), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(LINES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_unicode_text_comes_back(tmp_path_factory, line, encoding):
    assert mf.read_texts(saved(tmp_path_factory.getbasetemp(), "any.txt", line, encoding)) == [line]


@pytest.mark.parametrize("line", ["café", "£5", "Straße", "“so” – she said…", "5 × 3 ÷ 2 ± ½", "naïve charset=utf-8"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_short_western_texts(tmp_path, line, encoding):
    assert mf.read_texts(saved(tmp_path, "a.txt", line, encoding)) == [line]


def test_utf_8_that_reads_like_no_language_is_still_utf_8(tmp_path):
    path = saved(tmp_path, "a.csv", "token,count\nт,5\nও,5\n##マ,5\n")
    assert list(mf.read_counts(path).by_token) == ["т", "ও", "##マ"]


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1251", "Сколько будет 3 плюс 5?"),
        ("gb18030", "三加五等于多少？"),
        ("big5", "三加五等於多少？"),
        ("cp932", "三足す五は何ですか"),
        ("cp949", "3 더하기 5는 얼마입니까?"),
        ("cp1250", "Ile wynosi trzy dodać pięć?"),
        ("cp1252", "3 × 5 ÷ 2 ="),
        ("cp1252", "Somme de 3 à 5 :"),
    ],
)
@pytest.mark.parametrize("rows", [1, 200])
def test_what_excel_saves_around_the_world_is_read_and_the_guess_is_told(tmp_path, encoding, prompt, rows):
    path = saved(tmp_path, "a.csv", "prompt,answer\r\n" + f"{prompt},8\r\n" * rows, encoding)
    with pytest.warns(mf.MechFourierWarning, match=f"is read as .*{re.escape(prompt)}"):
        assert mf.read_problems(path).prompts == [prompt] * rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_accents_far_into_a_corpus(tmp_path, encoding):
    lines = [*["the ferry leaves at nine." * 40] * 300, *["a “café” for 5 €"] * 20]
    assert list(stream_texts(saved(tmp_path, "a.txt", "\n".join(lines), encoding))) == lines


@pytest.mark.parametrize(("text", "encoding"), [("é", "cp1252"), ("text\nりんごが3つあります", "cp932")])
def test_too_little_to_tell_the_encoding_by_gets_a_message(tmp_path, text, encoding):
    with pytest.raises(mf.InputError, match="Pass its encoding"):
        mf.read_texts(saved(tmp_path, "a.txt", text, encoding))


def test_a_large_corpus_is_utf_8_unless_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_LARGEST_DETECTED_CORPUS", 10, raising=False)
    assert list(stream_texts(saved(tmp_path, "a.txt", "un café au lait"))) == ["un café au lait"]
    path = saved(tmp_path, "a.txt", "un café au lait", "cp1252")
    with pytest.raises(mf.InputError, match="not utf-8 text"):
        list(stream_texts(path))
    assert list(stream_texts(path, encoding="cp1252")) == ["un café au lait"]


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-le"])
def test_every_reader_takes_an_encoding(tmp_path, encoding):
    def file(name, text):
        return saved(tmp_path, name, text, encoding)

    assert mf.read_texts(file("a.txt", "кот"), encoding=encoding) == ["кот"]
    assert mf.read_problems(file("a.csv", "prompt,answer\nкот,1"), encoding=encoding).prompts == ["кот"]
    assert mf.read_labelled(file("a.jsonl", '{"text": "кот", "label": 1}'), encoding=encoding).texts == ["кот"]
    assert mf.read_counts(file("a.json", '{"кот": 1}'), encoding=encoding).by_token == {"кот": 1}
    assert mf.read_counts(file("a.csv", "token,count\nкот,1"), encoding=encoding).by_token == {"кот": 1}
    tokenizer = tiny.encoder_tokenizer()
    counted = mf.count_tokens(tokenizer, file("a.txt", "кот ferry"), encoding=encoding)
    assert counted == mf.count_tokens(tokenizer, ["кот ferry"])
    for task, text in {"CoLA": "x\t1\t\tкот", "SST-2": "sentence\tlabel\nкот\t1"}.items():
        file("train.tsv", text), file("dev.tsv", text)
        assert mf.data.glue(task, tmp_path, encoding=encoding).train.texts == ["кот"]
    assert mf.data.folder_task(tmp_path, encoding=encoding).evaluation["dev"].texts == ["кот"]


def test_a_named_encoding_is_held_to(tmp_path):
    assert mf.read_texts(saved(tmp_path, "a.txt", "café", "utf-8-sig"), encoding="utf-8") == ["café"]
    path = saved(tmp_path, "a.txt", "café au lait", "cp1252")
    for encoding, message in {"utf-8": "not utf-8 text", "klingon": "not known", "hex": "not known"}.items():
        with pytest.raises(mf.InputError, match=message):
            mf.read_texts(path, encoding=encoding)


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)])
def test_compressed_files(tmp_path, suffix, pack):
    path = tmp_path / f"a.csv{suffix}"
    path.write_bytes(pack("prompt,answer\ncafé,1\n".encode("cp1252")))
    assert list(mf.read_problems(path)) == [("café", 1)]
    for damaged in (path.read_bytes()[:-9], b"prompt,answer\na,1\n"):
        path.write_bytes(damaged)
        with pytest.raises(mf.InputError, match="Cannot read"):
            mf.read_problems(path)


def test_a_compressed_corpus_streams_and_is_limited_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 10**6)
    path = tmp_path / "corpus.gz"
    path.write_bytes(gzip.compress(("café " * 200 + "\n").encode() * 30_000, 1))
    with pytest.raises(mf.InputError, match="the limit is"):
        mf.read_texts(path)
    tracemalloc.start()
    lines = sum(1 for _ in stream_texts(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lines == 30_000
    assert peak < 18e6  # Half of the corpus.


def test_a_folder_gives_every_format_and_says_what_it_leaves_out(tmp_path):
    saved(tmp_path, "a.txt", "one")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "two"}).encode()))
    pd.DataFrame({"text": ["three"]}).to_parquet(tmp_path / "c.parquet")
    pd.DataFrame({"text": ["four"]}).to_excel(tmp_path / "d.xlsx")
    (tmp_path / "e.gz").write_bytes(gzip.compress(b"five"))
    saved(tmp_path, "LICENSE", "unrelated")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"one"))
    saved(tmp_path, "f.jsonl.zst", "")
    with pytest.warns(mf.MechFourierWarning, match=r"f\.jsonl\.zst"), pytest.warns(match=r"a\.txt\.gz"):
        assert mf.read_texts(tmp_path) == ["one", "two", "three", "four", "five"]
