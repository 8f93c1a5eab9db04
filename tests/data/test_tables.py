"""Values from files as people save them, and files that spreadsheets can open safely."""

import cProfile
import csv
import gzip
import json
import zipfile
from datetime import datetime

import datasets
import huggingface_hub
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import write_squad

from lora_ens import LoraEnsError
from lora_ens.data.example import Example
from lora_ens.data.examples import Columns, read_examples
from lora_ens.data.tables.reading import open_table
from lora_ens.data.tables.sheet import Need
from lora_ens.data.tables.values import read_frame, read_values
from lora_ens.data.tables.writing import FORMATS, write_beside, write_table
from lora_ens.settings import Spelling

CLEAN = pd.DataFrame({"dose": [1234.5, -0.25, None], "place": ["Café", "Élan", "NA"]}).astype(
    {"place": object}
)


def frame_of(path, content, encoding="utf-8", **spelling):
    path.write_bytes(content.encode(encoding))
    sheet = open_table(path, [Need(["dose"])])
    return read_values(
        sheet, dict.fromkeys(name.lower() for name in sheet.columns), Spelling(**spelling)
    ).fractions()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        "dose,place\n1234.5,Café\n-0.25,Élan\n,NA\n",
        "Survey;;\r\n\r\nDOSE;Place;\r\n1234,5;Café;\r\n;;\r\n-0,25;Élan;\r\nn/a;NA;\r\n",
        "dose,place\n1234.5,Café\n(0.25),Élan\n-,NA\n",
        "dose;place\n1.234,5;Café\n-,25;Élan\n?;NA",
        'Dose\ndose,place\n"1,234.50",Café\n-2.5e-001,Élan\nNA,NA\n',
        "dose\tplace\n1 234,5 €\tCafé\n-0,25 €\tÉlan\n\tNA\n",
    ],
)
def test_numbers_as_people_save_them(tmp_path, content, encoding):
    pd.testing.assert_frame_equal(frame_of(tmp_path / "t.csv", content, encoding), CLEAN)


@pytest.mark.parametrize("content", ['dose,n\n"1,234",1\n', "dose;n\n1,234;1\n", "dose;n\n1.234;1\n"])
def test_a_decimal_mark_in_doubt_is_not_guessed(tmp_path, content):
    with pytest.raises(LoraEnsError, match="in data row 1, and its decimal mark is in doubt"):
        frame_of(tmp_path / "t.csv", content)
    both = {frame_of(tmp_path / "t.csv", content, decimal=mark).dose[0] for mark in ("point", "comma")}
    assert both == {1.234, 1234}


def test_another_column_settles_the_decimal_mark(tmp_path):
    assert frame_of(tmp_path / "t.csv", "dose;n\n1,234;0,5\n").dose[0] == 1.234


def test_a_slip_in_a_column_of_numbers_is_named(tmp_path):
    with pytest.raises(LoraEnsError, match="'l2' in data row 6, which is not a number"):
        frame_of(tmp_path / "t.csv", "dose,n\n" + "1,1\n" * 5 + "l2,1\n")


@pytest.mark.parametrize(
    "days",
    [
        "2024-05-02 2024-12-31",
        "02/05/2024 31/12/2024",
        "5/2/2024 12/31/2024",
        "2-May-2024 31-Dec-2024",
        "02.05.2024 31.12.2024",
    ],
)
def test_dates(tmp_path, days):
    found = frame_of(tmp_path / "t.csv", "dose,day\n" + "".join(f"1,{day}\n" for day in days.split())).day
    assert [str(day.date()) for day in found] == ["2024-05-02", "2024-12-31"]


def test_dates_in_doubt_are_not_guessed(tmp_path):
    with pytest.raises(LoraEnsError, match="day could be the month"):
        frame_of(tmp_path / "t.csv", "dose,day\n1,01/02/2024\n")
    assert frame_of(tmp_path / "t.csv", "dose,day\n1,01/02/2024\n", day_first=True).day[0].month == 2


texts = st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cn"]), min_size=1).filter(str.strip)


@given(st.lists(texts, min_size=1, max_size=5), st.sampled_from([".xlsx", ".jsonl", ".json", ".parquet"]))
def test_any_text_survives_writing_and_reading(tmp_path_factory, cells, ending):
    path, rows = tmp_path_factory.getbasetemp() / f"any{ending}", [{"prompt": cell} for cell in cells]
    write_table(path, ["prompt"], lambda: rows)
    assert list(open_table(path, [Need(["prompt"])]).rows()) == rows


def test_no_text_becomes_a_formula(tmp_path):
    rows = [{"=h": cell} for cell in ("=1+1", "+SUM(A1)", "-2+3", "@x", " =1", "{=A1}", "-3.5", "a=b")]
    for ending in (".csv", ".xlsx"):
        write_table(tmp_path / f"out{ending}", ["=h"], lambda: rows)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        cells = [cell for [cell] in csv.reader(file)]
    assert cells == ["'=h", "'=1+1", "'+SUM(A1)", "'-2+3", "'@x", "' =1", "{=A1}", "-3.5", "a=b"]
    assert b"<f" not in zipfile.ZipFile(tmp_path / "out.xlsx").read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("ending", FORMATS)
def test_output_keeps_rows_order_and_columns(tmp_path, ending):
    (tmp_path / "in.jsonl").write_text('{"id": 2, "Answer": "007"}\n{"id": 1, "Answer": "b", "late": "x"}\n')
    sheet = open_table(tmp_path / "in.jsonl", [])
    write_beside(tmp_path / f"out{ending}", sheet, ["answer"], lambda: [{"answer": "p"}, {"answer": "q"}])
    written = open_table(tmp_path / f"out{ending}", [Need(["id"])])
    assert set(written.columns) == {"id", "Answer", "late", "model_answer"}
    assert [(str(r["id"]), r["Answer"], r["model_answer"]) for r in written.rows()] == [
        ("2", "007", "p"),
        ("1", "b", "q"),
    ]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "out.xlsx").write_text("old")
    with pytest.raises(LoraEnsError, match="32,767 characters a cell"):
        write_table(tmp_path / "out.xlsx", ["a"], lambda: [{"a": "x" * 40_000}])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_workbook_with_a_cover_sheet_a_title_and_typed_cells(tmp_path):
    with pd.ExcelWriter(tmp_path / "qa.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="cover")
        cells = pd.DataFrame({"Question": ["a", "b", "c"], "Label": [7, "007", datetime(2024, 1, 2)]})
        cells.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    assert [e.answers[0] for e in read_examples(tmp_path / "qa.xlsx", labelled=True)] == [
        "7",
        "007",
        "2024-01-02",
    ]


def test_squad_json_gzip_and_named_columns(tmp_path):
    write_squad(tmp_path)
    first, *rest = read_examples(tmp_path / "dev-v1.1.json", labelled=True)
    assert (first.context, len(rest)) == ("Passage d0-0.", 239)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"Text,Label\na,b\n"))
    assert Columns(prompt_column="text").read(tmp_path / "t.csv.gz", labelled=True) == [Example("a", ("b",))]


def test_a_hub_data_set_with_class_labels(monkeypatch):
    features = datasets.Features(
        question=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    known = {
        ("me/qa", "small", "test"): datasets.Dataset.from_dict({"question": ["a"], "label": [1]}, features)
    }
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: known[*names, split])
    assert read_examples("hub:me/qa:small:test", labelled=True) == [Example("a", ("yes",))]
    with pytest.raises(LoraEnsError, match="Cannot load me/qa"):
        read_examples("hub:me/qa", labelled=True)


def test_lists_in_cells_are_sequences(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"a": [1, 2.5], "b": "[3, 4]"}))
    assert read_frame(tmp_path / "t.jsonl", {"a": None, "b": None}).iloc[0].tolist() == [[1, 2.5], [3, 4]]


def column_of(tmp_path, cells, **spelling):
    content = "dose\tx\n" + "".join(f"1\t{cell}\n" for cell in cells)
    return frame_of(tmp_path / "t.tsv", content, **spelling).x.tolist()


@pytest.mark.parametrize(
    "cell",
    ["-$8.50", "$-8.50", "($8.50)", "$(8.50)", "- 8.50 €", "8.50- EUR", "-R$ 8,50", "\u2212\uff18.\uff15"],
)
def test_a_sign_beside_a_currency(tmp_path, cell):
    assert column_of(tmp_path, [cell, "0"]) == [-8.5, 0]


def test_percentages_are_fractions_and_units_do_not_mix(tmp_path):
    assert column_of(tmp_path, ["12%", "0", "-3 %"]) == [0.12, 0, -0.03]
    for cells in (["12%", "7"], ["$12", "7 €"]):
        with pytest.raises(LoraEnsError, match="data row 2, where other rows are in"):
            column_of(tmp_path, cells)


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("11/28/24", "2024-11-28 00:00"),
        ("28.11.58", "1958-11-28 00:00"),
        ("28-Nov-24", "2024-11-28 00:00"),
        ("11/28/2024 4:07 PM", "2024-11-28 16:07"),
        ("Thursday, November 28th, 2024 at 12:07 a.m.", "2024-11-28 00:07"),
        ("2024-11-28T16:07:00+01:00", "2024-11-28 15:07"),
        ("4:07 pm", "2000-01-01 16:07"),
    ],
)
def test_short_years_and_times_of_day(tmp_path, cell, moment):
    assert column_of(tmp_path, [cell]) == [pd.Timestamp(moment, tz="UTC")]


def test_a_short_year_that_could_be_the_day_is_not_guessed(tmp_path):
    with pytest.raises(LoraEnsError, match="could be the month or the year"):
        column_of(tmp_path, ["24-11-28"])


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        ("a,3 b,5 c,9 Total,17", [3, 5, 9]),
        ("Total,17 a,3 b,5 c,9", [3, 5, 9]),
        ("a,3 b,5 Subtotal,8 c,9 d,2 Subtotal,11 Sum,19", [3, 5, 9, 2]),
        ("a,3 b,5 c,9 d,2 ,19", [3, 5, 9, 2]),
        ("7,3 8,5 9,9 TOTAL,17", [3, 5, 9]),
        ("Partial,3 Total,5 Partial,9 Total,4", [3, 5, 9, 4]),
    ],
)
def test_totals_are_left_out_but_a_category_named_total_is_not(tmp_path, lines, kept):
    (tmp_path / "t.csv").write_text("kind,paid\n" + lines.replace(" ", "\n"))
    sheet = open_table(tmp_path / "t.csv", [])
    assert (
        read_values(sheet, dict.fromkeys(sheet.columns), Spelling(), totals=False).frame.paid.tolist() == kept
    )


def test_the_work_of_reading_grows_linearly_with_the_width(tmp_path):
    calls = []
    for width in (100, 400):
        names = [f"c{n}" for n in range(width)]
        (tmp_path / "t.csv").write_text("\n".join([",".join(names), *[",".join(["1"] * width)] * 3]))
        with cProfile.Profile() as profile:
            read_frame(tmp_path / "t.csv", dict.fromkeys(names))
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[1] < 4.5 * calls[0]
