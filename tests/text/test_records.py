"""JSONL, JSON, CSV and TSV files as corpora."""

import csv
import io
import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.text import normalize, read_corpus
from tests.assertions import raises_minigpt_error
from tests.text.samples import join_documents

TEXTS = ["قلب, وآه", '"Well," said she; "no."', "two\nlines 🙂", "1984"]
RECORDS = [{"id": index, "text": text, "type": "text"} for index, text in enumerate(TEXTS)]
FRAGMENTS = st.sampled_from(["text", "ق", '"', ",", ";", "\t", "|", "\n", "\r\n", " ", "\\", "# "])


def format_jsonl(records, **kwargs):
    return "".join(json.dumps(record, **kwargs) + "\n" for record in records)


def format_csv(records, **kwargs):
    file = io.StringIO()
    writer = csv.DictWriter(file, records[0], **kwargs)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


def rename_text_field(name):
    return [{name: text} for text in TEXTS]


EQUIVALENT_FILES = {
    "escaped.jsonl": format_jsonl(RECORDS),
    "bom-crlf.NDJSON": "\ufeff" + format_jsonl(RECORDS, ensure_ascii=False).replace("\n", "\r\n\n"),
    "concatenated.jsonl": format_jsonl(RECORDS[:2]) + "\ufeff" + format_jsonl(RECORDS[2:]),
    "indented.jsonl": format_jsonl(RECORDS, indent=2),
    "only-field.jsonl": format_jsonl(rename_text_field("verse")),
    "strings.jsonl": format_jsonl(TEXTS),
    "array.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "lines.json": format_jsonl(RECORDS),
    "wrapper.json": json.dumps({"version": "1.1", "data": RECORDS}),
    "column.json": json.dumps({"text": TEXTS}),
    "excel.csv": "\ufeff" + format_csv(RECORDS),
    "doubled-cr.csv": format_csv(rename_text_field("verse"), lineterminator="\r\r\n"),
    "semicolons.csv": "sep=;\n" + format_csv(RECORDS, delimiter=";"),
    "title.csv": "Poems,,\n,,\n# Source: a book\n" + format_csv(RECORDS) + ",,\n",
    "concatenated.csv": format_csv(RECORDS[:2]) + format_csv(RECORDS[2:]),
    "capitalized.csv": format_csv([{"id": 1, " Text ": text} for text in TEXTS]),
    "spaces.csv": format_csv(RECORDS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "only-column.csv": "sep=,\n# Poems\n" + format_csv(rename_text_field("البيت")),
    "only-column-unquoted-comma.csv": format_csv(rename_text_field("verse"), delimiter=";"),
    "pandas-index.csv": format_csv([{"": 0, "verse": text} for text in TEXTS]),
    "quoted.tsv": format_csv(RECORDS, delimiter="\t"),
    "commas.tsv": format_csv(RECORDS),
}


@pytest.mark.parametrize("filename", EQUIVALENT_FILES)
def test_read_corpus_returns_text_of_each_record(write_file, filename):
    assert read_corpus(write_file(EQUIVALENT_FILES[filename], filename)).text == join_documents(
        *TEXTS
    )


@given(
    st.lists(st.lists(FRAGMENTS, min_size=1).map("".join).filter(str.strip), min_size=1),
    st.sampled_from([["text"], ["text", "id"], ["id", "text"]]),
    st.sampled_from([("csv", ","), ("csv", ";"), ("tsv", "\t")]),
)
def test_read_corpus_round_trips_csv_writer_output(write_file, texts, names, dialect):
    suffix, delimiter = dialect
    records = [{name: text if name == "text" else 1 for name in names} for text in texts]
    path = write_file(format_csv(records, delimiter=delimiter), f"table.{suffix}")
    assert read_corpus(path).text == join_documents(*map(normalize, texts))


def test_read_corpus_keeps_quotes_in_unquoted_tsv(write_file):
    texts = ['"Well," said she', '"unclosed', 'a 5" nail', '"whole"']
    path = write_file("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts), "table.tsv")
    assert read_corpus(path).text == join_documents(*texts)


def test_read_corpus_accepts_csv_cell_over_default_field_size_limit(write_file):
    assert read_corpus(write_file("text\n" + "a" * 200_000, "a.csv")).text == join_documents(
        "a" * 200_000
    )


def test_read_corpus_corpus_format_overrides_suffix(write_file):
    content = format_jsonl(RECORDS)
    assert read_corpus(write_file(content, "a.txt"), corpus_format="jsonl").text == join_documents(
        *TEXTS
    )
    assert read_corpus(write_file(content, "a.jsonl"), corpus_format="text").text == content


@pytest.mark.parametrize(("suffix", "format_file"), [("jsonl", format_jsonl), ("csv", format_csv)])
@pytest.mark.parametrize("first_name", ["id", ""])
def test_read_corpus_ambiguous_field_needs_text_field(write_file, suffix, format_file, first_name):
    records = [{first_name: 1, "type": "text", "body": text} for text in TEXTS]
    path = write_file(format_file(records), f"a.{suffix}")
    with raises_minigpt_error(path, "'type', 'body'", "text_field"):
        read_corpus(path)
    with raises_minigpt_error(path, "'bdy'", "'type', 'body'"):
        read_corpus(path, text_field="bdy")
    assert read_corpus(path, text_field="body").text == join_documents(*TEXTS)


@pytest.mark.parametrize(
    ("filename", "content", "names"),
    [
        ("a.jsonl", '{"prompt": "a", "completion": "b"}\n' * 2, "'prompt' and 'completion'"),
        ("a.csv", "Prompt,Completion\na,b\n", "'prompt' and 'completion'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}\n' * 2, "'messages'"),
        ("a.json", '{"messages": [{"role": "user", "text": "a"}]}', "'messages'"),
    ],
)
def test_read_corpus_rejects_fine_tuning_records_by_name(write_file, filename, content, names):
    with raises_minigpt_error(filename, "fine-tuning", names):
        read_corpus(write_file(content, filename))


def test_read_corpus_skips_and_counts_records_without_text(write_file, caplog):
    content = '{"text": null}\n{"text": "a"}\n{"text": NaN}\n{}\n{"text": " "}\n{"text": "b"}'
    with caplog.at_level(logging.INFO, "minigpt"):
        assert read_corpus(write_file(content, "a.jsonl")).text == join_documents("a", "b")
    assert "skipped 4 records" in caplog.text


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3, column 10: invalid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": 5}', "line 3: field 'text' must be a string"),
        ("a.jsonl", '{"text": "a"}\n{"id": 1, "body": "b"}', "line 2: earlier records"),
        ("a.jsonl", '{"title": "a"}\n{"title": "b", "text": "c"}', "line 2: earlier records"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "line 2: the text has the unpaired"),
        ("a.jsonl", "a plain text", "corpus_format='text'"),
        ("a.json", '["a",\n"b", 3]', "line 2, record 3: a record must be an object or a string"),
        ("a.json", '["a" "b"]', "line 1, column 6: invalid JSON"),
        ("a.json", '["a",', "invalid JSON"),
        ("a.json", '{"title": "a", "body": "a long text", "tags": ["b"]}', "'body', 'tags'"),
        ("a.json", '{"id": ' + "1" * 5000 + "}", "cannot parse JSON"),
        ("a.json", "[]", "no documents"),
        ("a.csv", "", "no documents"),
        ("a.csv", "id,text\n1,\n", "no documents"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: expected 2 columns"),
        ("a.csv", "id,text\n1,first\nsecond\n", "line 3: expected 2 columns"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quoted text does not end"),
        ("a.csv", "text,text\na,b\n", "line 1: the text column appears twice"),
        ("a.csv", "Poems\nid;verse\n1;a\n2;b\n", "has 'id', 'verse'"),
        ("a.csv", "Poems\n\nverse\na\nb\n", "line 1: cannot tell whether this is a title"),
        ("a.csv", "```csv\nverse\na\n```\n", "line 1: cannot tell whether this is a title"),
    ],
    ids=lambda value: value[:30],
)
def test_read_corpus_rejects_malformed_file_with_location(write_file, filename, content, message):
    path = write_file(content, filename)
    with raises_minigpt_error(path, message):
        read_corpus(path)
