"""Whole tables and named columns: stray quotes are loud, and right ones are read at any length."""

import csv
import io

import pytest

from torch_bayes.recipes.common.sheets import read_sheet
from torch_bayes.recipes.finetune.data import read_texts

READERS = {
    "regression": lambda path: read_sheet(path).column("text", "").cells,
    "finetune": lambda path: read_texts(path, "text", "label").items,
}


@pytest.fixture(params=READERS)
def read(request, tmp_path):
    def texts_in(content):
        (path := tmp_path / "table").write_bytes(content.encode())
        return READERS[request.param](path)

    return texts_in


def rows(texts, labels=("0", "1"), order=1):
    body = [(text, labels[row % 2]) for row, text in enumerate([*texts, *"abcdef"])]
    return [row[::order] for row in [("text", "label"), *body]]


def written(texts, separator, labels=("0", "1")):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(rows(texts, labels))
    return file.getvalue()


@pytest.mark.parametrize("order", [1, -1], ids=["text first", "text last"])
@pytest.mark.parametrize("labels", [("0", "1"), ("bad", "good")], ids=["numbers", "words"])
@pytest.mark.parametrize("separator", "\t,")
def test_rows_that_stray_quotes_join_are_loud(read, separator, labels, order):
    texts = ['"Best film ever', "dull", "fine", "he is 5'11\""]
    content = "".join(separator.join(row) + "\r\n" for row in rows(texts, labels, order))
    with pytest.warns(UserWarning, match="lines 2 to 5 look like 4 rows.*double those within"):
        read(content)


@pytest.mark.parametrize("labels", [("0", "1"), ("bad", "good")], ids=["numbers", "words"])
@pytest.mark.parametrize("separator", "\t,;")
def test_rightly_quoted_texts_are_quiet(read, separator, labels):
    texts = ["Dear Ann,\nthanks", "Well, yes\nand no", "a, b\nc, d\ne", '"Hi\n\n5\'11"', "a\tb"]
    assert read(written(texts, separator, labels))[:5] == texts


@pytest.mark.parametrize("count", [1, 5])
def test_texts_of_150_kb_are_read(read, count):
    texts, limit = ['He said; "no".\n' * 10_000 + "End"] * count, csv.field_size_limit()
    assert read(written(texts, ","))[:count] == texts
    assert csv.field_size_limit() == limit
