import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mechfourier as mf
from mechfourier.data.run_record import read_record
from mechfourier.data.sources import as_data
from tests.data.saving import saved

SCORES = pd.DataFrame({"text": ["NA", "007", "a, b"], "label": [3.8, 0.5, 2.0]})
LONG = "x" * 5_000_000


def scores(folder, *cells, delimiter="\t"):
    text = "\n".join([f"text{delimiter}score", *(f"a{delimiter}{cell}" for cell in cells)])
    return mf.read_labelled(saved(folder, "a.csv", text)).labels


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", SCORES.to_parquet),
        ("a.parquet", SCORES.set_index("text").to_parquet),
        ("a.xlsx", SCORES.to_excel),
        ("a.xlsx", lambda path: SCORES.to_excel(path, startrow=2, startcol=1, index=False)),
        ("a.csv.gz", SCORES.to_csv),
        ("a.tsv", lambda path: SCORES.to_csv(path, sep="\t", decimal=",", float_format="%.3f")),
        ("a.jsonl.gz", lambda path: SCORES.to_json(path, orient="records", lines=True)),
    ],
)
def test_what_pandas_writes_comes_back(tmp_path, name, write):
    write(tmp_path / name)
    wanted = mf.data.Labelled(SCORES.text, SCORES.label)
    assert mf.read_labelled(tmp_path / name) == as_data(tmp_path / name, "text") == wanted


def test_a_workbook_has_one_sheet_with_the_columns(tmp_path):
    def read(**sheets):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name)
        return mf.read_labelled(tmp_path / "a.xlsx")

    notes = pd.DataFrame({"note": ["see the next sheet"]})
    assert read(notes=notes, data=SCORES).labels == [3.8, 0.5, 2]
    with pytest.raises(mf.InputError, match=r"sheets \['train', 'test'\]"):
        read(train=SCORES, test=SCORES)
    with pytest.raises(mf.InputError, match="no column 'text' and 'label'"):
        read(notes=notes)


@pytest.mark.parametrize(("name", "kind"), [("a.xlsx", "an Excel workbook"), ("a.parquet", "Parquet")])
def test_a_misnamed_table_is_refused(tmp_path, name, kind):
    with pytest.raises(mf.InputError, match=f"cannot be read as {kind}"):
        mf.read_labelled(saved(tmp_path, name, "text,label\na,1\n"))


def test_a_question_and_a_sentence_are_a_pair(tmp_path):
    path = saved(tmp_path, "a.csv", "Question,sentence,label\nWho?,Me.,1\n")
    wanted = mf.data.Labelled(["Who?"], [1], ["Me."])
    assert mf.read_labelled(path) == as_data(path, "text") == mf.read_labelled(path, pair="sentence") == wanted
    assert as_data(pd.DataFrame({"question": ["Who?"], "sentence": ["Me."]}), "text") == ["Who? Me."]
    assert mf.read_labelled(path, text="sentence") == mf.data.Labelled(["Me."], [1])


def test_a_column_of_texts_is_never_left_out_in_silence(tmp_path):
    with pytest.warns(mf.MechFourierWarning, match="'question' is left out"):
        assert mf.read_labelled(saved(tmp_path, "a.csv", "question,text,label\na,b,1\n")).texts == ["b"]
    with pytest.warns(mf.MechFourierWarning, match="'hypothesis' is left out"):
        assert mf.read_texts(saved(tmp_path, "a.csv", "premise,hypothesis\na,b\n")) == ["a"]


@pytest.mark.parametrize("first", [{"text": "a"}, {"text": "a", "label": 0}])
def test_a_key_that_the_first_record_lacks_is_not_dropped(tmp_path, first):
    path = saved(tmp_path, "a.json", json.dumps([first, {"text": "b", "pair": "c", "label": 1}]))
    with pytest.raises(mf.InputError, match="row 1, has no text for its pair"):
        as_data(path, "text")


def test_one_json_line_is_one_row_whatever_it_nests(tmp_path):
    line = json.dumps({"text": "In Paris", "spans": [{"text": "Paris"}]})
    assert mf.read_texts(saved(tmp_path, "a.jsonl", line)) == ["In Paris"]


@pytest.mark.parametrize("text", ["review,type\nfine,image\nnice,text\nbad,video\n", "review\nfine\ntext\nbad\n"])
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, text):
    with pytest.raises(mf.InputError, match=r"no column 'text'. Its row 1 reads \['review'"):
        mf.read_texts(saved(tmp_path, "a.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        "Reviews\nid,text\n1,a\n",
        "Reviews\n\ntext\na\n",
        "Reviews\ntext\na\n",
        "# Source: x\ntext\na\n",
        "By,me\nOn,Monday\n\nid,text\n1,a\n",
    ],
)
def test_a_header_may_stand_under_a_title(tmp_path, text):
    assert mf.read_texts(saved(tmp_path, "a.csv", text)) == ["a"]


@pytest.mark.parametrize("delimiter", "\t;|,")
def test_a_pandas_index_stays_out_of_the_texts(tmp_path, delimiter):
    SCORES[["text"]].to_csv(tmp_path / "a.tsv", sep=delimiter)
    assert mf.read_texts(tmp_path / "a.tsv") == ["NA", "007", "a, b"]


def test_a_single_column_may_hold_any_punctuation(tmp_path):
    lines = ['"Well", she said', "a; b | c\td", ", " * 20 + "e"]
    assert mf.read_texts(saved(tmp_path, "a.csv", "\n".join(["text", *lines]))) == lines


@pytest.mark.parametrize("delimiter", "\t;")
@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["3,800", "0,500", "2,25"], [3.8, 0.5, 2.25]),
        (["3.800", "1.234,5"], [3800, 1234.5]),
        (["3,800", "3.800", "2.25"], [3800, 3.8, 2.25]),
    ],
)
def test_a_column_has_one_decimal_mark(tmp_path, cells, numbers, delimiter):
    assert scores(tmp_path, *cells, delimiter=delimiter) == numbers


@pytest.mark.parametrize("cells", [["3,800", "4,250"], ["3,800", "2,25", "2.25"]])
def test_a_score_with_two_readings_is_refused(tmp_path, cells):
    with pytest.raises(mf.InputError, match=r"row 2, has the label '3,800'.*Write 3800 or 3\.8"):
        scores(tmp_path, *cells)


@pytest.mark.parametrize("gap", ["NaN", "nan", "n/a", "NULL", "-inf", "#DIV/0!", "-", "unknown", "12.5%"])
def test_a_gap_among_scores_does_not_make_them_classes(tmp_path, gap):
    with pytest.raises(mf.InputError, match=r"row 3, has the label .* not a number"):
        scores(tmp_path, "1.5", gap)


def test_classes_may_be_named_like_gaps_or_numbers_but_labels_are_never_missing(tmp_path):
    assert scores(tmp_path, "None", "NA", "1", "other") == ["None", "NA", "1", "other"]
    assert scores(tmp_path, "Total", "Part", "Total") == ["Total", "Part", "Total"]
    with pytest.raises(mf.InputError, match="marks a missing value"):
        scores(tmp_path, "yes", "no", "#N/A")
    with pytest.raises(mf.InputError, match=r"Example 1, .* nan"):
        mf.data.Labelled(["a", "b"], [1.5, float("nan")])


@pytest.mark.parametrize("cell", ["1.23457E+15", "1.23457e+15", "1.02E+03", "1E+15"])
def test_an_answer_that_a_spreadsheet_rounded_is_refused(tmp_path, cell):
    with pytest.raises(mf.InputError, match=r"row 2.*rounded"):
        mf.read_problems(saved(tmp_path, "a.csv", f"prompt,answer\na,{cell}\n"))


def test_an_exponent_that_hides_nothing_is_read(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt,answer\na,1e+05\nb,1.080000000000000000e+02\nc,1.5e3\n")
    assert mf.read_problems(path).answers == [100_000, 108, 1500]


def test_operands_come_from_the_columns_a_and_b(tmp_path):
    path = saved(tmp_path, "a.csv", 'prompt,answer,B,a\n1000 + 24 =,1024,24.0,"1,000"\n')
    assert list(mf.read_problems(path).operands) == [(1000, 24)]


@pytest.mark.parametrize(("headers", "cells"), [("a,b", "yes,no"), ("a,c", "1,2"), ("a,b", ","), ("a,A,b", "x,1,2")])
@pytest.mark.filterwarnings("error::mechfourier.MechFourierWarning")
def test_other_columns_named_a_and_b_are_ignored(tmp_path, headers, cells):
    problems = mf.read_problems(saved(tmp_path, "a.csv", f"prompt,answer,{headers}\n1 + 2 =,3,{cells}\n"))
    assert (list(problems), problems.operands) == ([("1 + 2 =", 3)], None)


def test_operands_with_a_gap_are_dropped_with_a_warning(tmp_path):
    with pytest.warns(mf.MechFourierWarning, match="row 3, has no operand b"):
        problems = mf.read_problems(saved(tmp_path, "a.csv", "prompt,answer,a,b\n1 + 2 =,3,1,2\n4 =,4,4,\n"))
    assert problems.operands is None


@pytest.mark.parametrize("layout", [{"orient": "records"}, {"orient": "columns"}, {"orient": "records", "lines": True}])
def test_counts_as_a_json_table(tmp_path, layout):
    pd.DataFrame({"token": ["\n", " the"], "count": [3, 5]}).to_json(tmp_path / "a.json", **layout)
    assert mf.read_counts(tmp_path / "a.json").by_token == {"\n": 3, " the": 5}


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.dictionaries(st.text(' a,"\n\r\t', min_size=1).filter(lambda token: token[-1] != " "), st.integers(0, 10**6)),
    st.sampled_from(",\t"),
)
def test_any_token_that_a_csv_writer_writes_comes_back(tmp_path_factory, counts, delimiter):
    counts |= {" ": 2, "null": 3, "\n": 1}
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("token", "count"), *counts.items()])
    assert mf.read_counts(saved(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue())).by_token == counts


def test_total_is_a_token_unless_it_is_the_sum(tmp_path):
    assert mf.read_counts(saved(tmp_path, "a.csv", "token,count\na,9\nTotal,2\n")).by_token == {"a": 9, "Total": 2}
    with pytest.raises(mf.InputError, match="row 4, looks like a spreadsheet's totals"):
        mf.read_counts(saved(tmp_path, "a.csv", "token,count\na,9\nb,2\nTotal,11\n"))


def test_json_counts_add_up_and_are_numbers(tmp_path):
    assert mf.read_counts(saved(tmp_path, "a.json", '{"a": 2, "a": 3}')).by_token == {"a": 5}
    with pytest.raises(mf.InputError, match="entry 1"):
        mf.read_counts(saved(tmp_path, "a.json", '{"a": true}'))
    with pytest.raises(mf.InputError, match="finite"):
        mf.data.Counts({"a": float("nan")})


def test_a_task_with_two_tables_for_one_split_is_refused(tmp_path):
    for name in ("train.csv", "train.tsv", "test.csv"):
        saved(tmp_path, name, "text,label\na,1\n")
    with pytest.raises(mf.InputError, match=r"both train\.csv and train\.tsv"):
        mf.data.folder_task(tmp_path)


@pytest.mark.parametrize("read", [mf.read_problems, mf.read_counts, lambda path: read_record(path.parent)])
@pytest.mark.parametrize("text", ["[" * 100_000, '{"a":' * 100_000, "9" * 5000], ids=["lists", "objects", "digits"])
def test_absurd_json_is_refused(tmp_path, read, text):
    with pytest.raises(mf.InputError, match=r"nested too deeply|digits|damaged"):
        read(saved(tmp_path, "mechfourier.json", text))


@pytest.mark.parametrize(
    ("read", "name", "template"),
    [
        (mf.read_problems, "a.csv", "prompt,answer\na,@\n"),
        (mf.read_problems, "a.csv", "@\n"),
        (mf.read_problems, "a.json", '[{"@": 1}]'),
        (mf.read_labelled, "a.csv", "text,label\na,1\nb,2\nc,@\n"),
        (mf.read_counts, "a.json", '[["@", -1]]'),
        (mf.read_counts, "a.csv", "token,count\n@,-1\n"),
    ],
)
def test_a_huge_cell_is_not_echoed(tmp_path, read, name, template):
    with pytest.raises(mf.InputError) as raised:
        read(saved(tmp_path, name, template.replace("@", LONG)))
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize("suffix", ["", "json", "jsonl", "parquet", "csv", "xlsx"])
def test_a_final_line_break_is_part_of_a_text_and_so_are_the_spaces_that_a_program_wrote(tmp_path, suffix):
    texts = ["Q: 1 + 2\nA:\n", " 1\xa0+ 2 = "]
    frame = pd.DataFrame({"prompt": texts, "text": texts, "answer": 3, "label": ["yes\n", " yes"]})
    source = tmp_path / f"a.{suffix}" if suffix else frame
    writers = {"json": frame.to_json, "parquet": frame.to_parquet, "csv": frame.to_csv, "xlsx": frame.to_excel}
    writers["jsonl"] = lambda path: frame.to_json(path, orient="records", lines=True)
    if suffix:
        writers[suffix](source)
    wanted = [texts[0], "1 + 2 ="] if suffix in ("csv", "xlsx") else texts
    assert mf.read_problems(source).prompts == wanted
    assert mf.read_labelled(source) == mf.data.Labelled(wanted, ["yes", "yes"])


def test_a_text_may_read_like_its_header_but_joined_files_still_lose_theirs(tmp_path):
    pd.DataFrame({"text": ["a", "text", "b"]}).to_excel(tmp_path / "a.xlsx", index=False)
    for path in (tmp_path / "a.xlsx", saved(tmp_path, "a.csv", "text\na\ntext\nb\n")):
        assert mf.read_texts(path) == ["a", "text", "b"]
    for text in ("id,text\n1,a\nid,text\n2,b\n", "\ufefftext\na\n\ufefftext\nb\n"):
        assert mf.read_texts(saved(tmp_path, "a.csv", text)) == ["a", "b"]


def test_a_label_in_full_width_letters_or_with_loose_accents_is_the_same_class(tmp_path):
    assert scores(tmp_path, "café", "cafe\u0301", "ｃａｆé", "tea") == ["café", "café", "café", "tea"]
