import csv
import io
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mechfourier as mf
from mechfourier.data import decoding, texts
from mechfourier.data.sources import as_data
from tests import tiny
from tests.data.saving import saved

WANTED = [("Café: 15, and 93 =", 108), ('Say "1000" + 24', 1024)]
CLEAN = 'prompt,answer\n"Café: 15, and 93 =",108\n"Say ""1000"" + 24",1024\n'
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in WANTED]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.replace(" ", "\xa0")),
        ("a.csv", CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        (
            "a.csv",
            "My problems,\n\n" + CLEAN.replace("prompt,answer", " Prompt , ANSWER").replace("108\n", "108.0\n,\n\n"),
        ),
        ("a.csv", CLEAN.replace(",1024", ',"1,024"')),
        ("a.CSV", 'sep=;\nid;Answer;Prompt\n1;108,0;Café: 15, and 93 =\n2;1 024;"Say ""1000"" + 24"\n'),
        ("a.tsv", 'prompt\tanswer\nCafé: 15, and 93 =\t108\nSay "1000" + 24\t1,024\n'),
        ("a.json", json.dumps(RECORDS, ensure_ascii=False)),
        ("a.json", json.dumps({"name": "mine", "problems": RECORDS})),
        ("a.json", pd.DataFrame(RECORDS).to_json()),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_problem_files_as_people_save_them(tmp_path, name, text, encoding):
    assert list(mf.read_problems(saved(tmp_path, name, text, encoding))) == WANTED


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(
        st.tuples(
            st.text('ab ,;"\n\t=é', min_size=1).map(lambda text: text.strip(" \t")).filter(str.strip),
            st.integers(-(10**9), 10**9),
        ),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "answer"), *rows])
    assert list(mf.read_problems(saved(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue()))) == rows


def test_answers_that_are_words_keep_their_spaces(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt,answer\nBob gave it to, Ann\nNew, York City\nCatch-,22\n")
    assert mf.read_problems(path).answers == [" Ann", " York City", "22"]


def test_a_dataframe_is_a_table():
    assert list(mf.read_problems(pd.DataFrame(RECORDS).astype({"answer": float}).rename(columns=str.title))) == WANTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "prompt,result\na,1\n", "no column 'answer'. Its row 1"),
        ("a.csv", "prompt,answer,Answer\na,1,2\n", "more than one"),
        ("a.csv", "prompt,answer\na,1\n\nb,2.5\n", "row 4.*not a whole number"),
        ("a.csv", "prompt,answer\na,many\nb,1\nc,2\n", "row 2.*not a number"),
        ("a.csv", "prompt,answer\nGive it to,Ann\n", "row 2.*not a number, and would run into its prompt"),
        ("a.csv", "prompt,answer\na,n/a\nb,1\n", "row 2.*not a number"),
        ("a.csv", "prompt,answer\na,\n", "row 2, has no answer"),
        ("a.csv", "prompt,answer\na,1,024\n", "row 2, has 3 cells"),
        ("a.csv", "prompt,answer\na,1.000\n", "may group thousands"),
        ("a.csv", "prompt;answer\na;1,000\n", "may group thousands"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "row 3, has a stray quotation mark"),
        ("a.csv", "prompt,answer\na,1\nTotal,1\n", "row 3, looks like a spreadsheet's totals"),
        ("a.csv", "prompt,answer\na,1e99\n", "limit"),
        ("a.jsonl", '{"prompt": "a", "answer": 1}\n{"prompt": "b"}', "row 2, has no answer"),
        ("a.json", '[{"prompt": "a", "answer": true}]', "row 1.*not a number"),
        ("a.json", "[{", "not valid JSON"),
        ("a.csv", "PK\0\0", "binary"),
    ],
)
def test_bad_problem_files_name_the_cause_and_the_row(tmp_path, name, text, message):
    with pytest.raises(mf.InputError, match=message):
        mf.read_problems(saved(tmp_path, name, text))


def test_a_prompt_longer_than_the_context_is_named_by_its_row_in_the_file(tmp_path):
    problems = mf.read_problems(saved(tmp_path, "a.csv", f"prompt,answer\na,1\n\n{'of ' * 200},2\n"))
    with pytest.raises(mf.InputError, match=r"a\.csv, row 4, takes 200 tokens"):
        mf.evaluate(tiny.loaded("gpt2"), problems[::-1])


def test_a_file_past_the_limit_is_refused_but_still_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 10)
    monkeypatch.setattr(texts, "_LONGEST_LINE", 16)
    path = saved(tmp_path, "corpus.txt", "the ferry leaves " * 9)
    with pytest.raises(mf.InputError, match="the limit is"):
        mf.read_texts(path)
    assert mf.count_tokens(tiny.encoder_tokenizer(), path).by_token["ferry"] == 9


def test_texts_from_files_folders_and_tables(tmp_path):
    saved(tmp_path, "a.txt", " Café one \r\n\r\ntwo\r\n", "cp1252")
    saved(tmp_path, "b.csv", "Text\nthree, and more\n")
    saved(tmp_path, ".DS_Store", "\0")
    saved(tmp_path, "._a.txt", "\0")
    assert mf.read_texts(tmp_path) == ["Café one", "two", "three, and more"]
    with pytest.raises(mf.InputError, match="no file or folder"):
        mf.read_texts(tmp_path / "missing.txt")


def test_fasta_wrapped_or_in_lower_case(tmp_path):
    assert mf.read_texts(saved(tmp_path, "a.fasta", ">one\r\nmkv\r\nLA*\r\n\r\n>two x\r\nGG\r\n")) == ["MKVLA", "GG"]
    for text, message in (
        (">one\n>two\nGG", "line 1, starts"),
        ("MKV\n", "not FASTA"),
        (">one\nMK1", "line 2, holds '1'"),
    ):
        with pytest.raises(mf.InputError, match=message):
            mf.read_texts(saved(tmp_path, "a.fasta", text))


def test_labelled_tables(tmp_path):
    data = mf.read_labelled(saved(tmp_path, "a.tsv", 'Sentence1\tsentence2\tlabel\n"a\tb\tYes\nc\td"\tyes\n'))
    assert (data.texts, data.pairs, data.labels) == (['"a', "c"], ["b", 'd"'], ["Yes", "Yes"])
    assert mf.read_labelled(
        saved(tmp_path, "a.csv", "review;stars\na;4,5\nb;1\n"), text="review", label="stars"
    ).labels == [4.5, 1]
    assert mf.read_labelled(saved(tmp_path, "a.csv", "text,label\na,1.0\nb,0E+00\n")).labels == [1, 0]


def test_counts_from_each_kind_of_file_and_either_kind_of_key(tmp_path):
    tokenizer, counts = tiny.encoder_tokenizer(), {"the": 7, "##s": 1024}
    files = {
        "a.json": json.dumps(counts),
        "b.json": json.dumps(list(counts.items())),
        "c.csv": 'Token,Count\nthe,7\n##s,"1,024"\n',
    }
    for name, text in files.items():
        table = mf.read_counts(saved(tmp_path, name, text)).by_id(tokenizer)
        assert (table[tokenizer.convert_tokens_to_ids(list(counts))].tolist(), table.sum()) == ([7, 1024], 1031)
    with pytest.raises(mf.InputError, match="entry 1"):
        mf.read_counts(saved(tmp_path, "a.json", '[["the", -1]]'))


def test_datasets_objects():
    model, rows = tiny.loaded("bert"), tiny.texts(4)
    assert mf.evaluate(model, datasets.Dataset.from_dict({"text": rows})).loss == mf.evaluate(model, rows).loss
    table = datasets.Dataset.from_dict({"question": ["a", "b"], "sentence": ["c", "d"], "label": [1, 0], "idx": [0, 1]})
    table = table.cast_column("label", datasets.ClassLabel(names=["entailment", "not_entailment"]))
    task = mf.data.glue("qnli", datasets.DatasetDict(train=table, validation=table, test=table))
    assert list(task.evaluation) == ["validation"]
    assert task.train == mf.data.Labelled(["a", "b"], [1, 0], ["c", "d"], ["entailment", "not_entailment"])
    images = as_data(datasets.Dataset.from_dict({"img": [Image.new("L", (4, 4))], "label": [2]}), "image")
    assert (images.load(0).size, images.labels) == ((4, 4), [2])
    clips = as_data(
        datasets.Dataset.from_dict({"audio": [{"array": [0.1] * 8000, "sampling_rate": 8000}], "text": ["A"]}), "audio"
    )
    assert (len(clips.load(0, 16000)), clips.transcripts) == (16000, ["A"])


def test_a_tokens_leading_space_is_kept_and_a_frame_is_counted_by_its_texts(tmp_path):
    assert mf.read_counts(saved(tmp_path, "a.csv", "token,count\n the,9\nthe,1\n")).by_token == {" the": 9, "the": 1}
    assert mf.count_tokens(tiny.encoder_tokenizer(), pd.DataFrame({"text": ["ferry ferry"]})).by_token["ferry"] == 2
    with pytest.raises(mf.InputError, match="splits"):
        mf.count_tokens(tiny.encoder_tokenizer(), {"train": ["a"]})
    assert as_data(pd.DataFrame({"premise": ["a"], "hypothesis": ["b"]}), "text") == ["a b"]
