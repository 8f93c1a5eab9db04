"""Users' examples, in memory and in files as people save them."""

import csv
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ens import LoraEnsError
from lora_ens.data.example import Example
from lora_ens.data.examples import read_examples

ROWS = [
    {"prompt": "Où est le café ?", "answer": "yes"},
    {"prompt": 'Deux, "trois"; quatre', "answer": "NA"},
    {"prompt": "Élève\nà côté", "answer": "0.50"},
    {"prompt": "Ça coûte 5 €", "answer": "007"},
    {"prompt": "Très bientôt", "answer": "None"},
]
EXPECTED = [Example(row["prompt"], (row["answer"],)) for row in ROWS]


def write_csv(path, rows=ROWS, encoding="utf-8", delimiter=",", above="", header=("prompt", "answer")):
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(above)
        csv.writer(file, delimiter=delimiter).writerows(
            [header, *(row.values() for row in rows), ["", ""], []]
        )
    return path


@pytest.mark.parametrize("form", [list, iter, pd.DataFrame, datasets.Dataset.from_list])
def test_forms_in_memory(form):
    assert read_examples(form(ROWS), labelled=True) == EXPECTED


def test_gaps_numbers_and_lists_in_a_frame():
    frame = pd.DataFrame({"Prompt": ["a", "b"], "answer": [7, ["x", "y"]], "context": [None, "c"]})
    assert read_examples(frame, labelled=True) == [Example("a", ("7",)), Example("b", ("x", "y"), "c")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delimiter": ";", "above": "Survey;;\r\n\r\n"},
        {"delimiter": "\t", "encoding": "utf-16"},
        {"encoding": "utf-8-sig"},
        {"encoding": "cp1252"},
        {"header": ("PROMPT", " Answer ")},
    ],
)
def test_csv_as_people_save_it(tmp_path, options):
    assert read_examples(write_csv(tmp_path / "qa.CSV", **options), labelled=True) == EXPECTED


def test_other_file_formats(tmp_path):
    (tmp_path / "qa.json").write_text(json.dumps(ROWS))
    (tmp_path / "qa.jsonl").write_text("\n\n".join(map(json.dumps, ROWS)))
    pd.DataFrame(ROWS).to_parquet(tmp_path / "qa.parquet")
    assert [read_examples(str(path), labelled=True) for path in tmp_path.iterdir()] == [EXPECTED] * 3


def test_json_numbers_stay_as_typed(tmp_path):
    (tmp_path / "qa.jsonl").write_text('{"prompt": "p", "answer": 0.50}')
    assert read_examples(tmp_path / "qa.jsonl", labelled=True)[0].answers == ("0.50",)


def test_a_space_after_each_separator_is_not_text(tmp_path):
    (tmp_path / "qa.csv").write_text('prompt, answer\nWhich?, "a, b"\n')
    assert read_examples(tmp_path / "qa.csv", labelled=True) == [Example("Which?", ("a, b",))]


def test_one_column(tmp_path):
    (tmp_path / "q.csv").write_text('prompt\nApples; pears?\n"Plums, too?"\n')
    assert read_examples(tmp_path / "q.csv", labelled=False) == [
        Example("Apples; pears?"),
        Example("Plums, too?"),
    ]


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip)


@given(
    st.lists(st.fixed_dictionaries({"prompt": texts, "answer": texts}), min_size=1), st.sampled_from(",;\t")
)
def test_any_text_survives_a_csv(tmp_path_factory, rows, delimiter):
    rows = [{name: row[name] for name in ("prompt", "answer")} for row in rows]
    path = write_csv(tmp_path_factory.getbasetemp() / "any.csv", rows, delimiter=delimiter)
    assert read_examples(path, labelled=True) == read_examples(rows, labelled=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "qa.csv",
            "Message,Label\na,b\n",
            "no column 'prompt'; it has 'Message' and 'Label'",
        ),
        ("qa.csv", "prompt,answer\nHow much?,1,234\n", "Row 2 of .* 3 cells under 2 headings"),
        ("qa.csv", "prompt,answer,Answer\na,b,c\n", "two columns named"),
        ("qa.csv", 'prompt,answer\n"open,b\nc,d\n', "unexpected end of data"),
        ("qa.csv", "prompt,answer\na,\n", "Example 1 has an empty answer"),
        ("qa.csv", "prompt,answer\n", "no examples"),
        ("qa.jsonl", '{"prompt": "a", "answer": "b"}\n{oops', "Line 2 of .* is not valid JSON"),
        ("qa.json", '{"data": 1}', "neither a list of objects"),
        ("qa.parquet", "text", "Cannot read"),
        ("qa.pkl", "", "must end in"),
        ("absent.csv", None, "No such file"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(LoraEnsError, match=message):
        read_examples(tmp_path / name, labelled=True)
