"""Which row is the header, which bytes are which text, and which quotes are quoting."""

import json
import unicodedata

import datasets
import httpx
import huggingface_hub
import pandas as pd
import pytest
import xlsxwriter
from huggingface_hub.errors import RepositoryNotFoundError
from hypothesis import given
from hypothesis import strategies as st

from lora_ens import LoraEnsError
from lora_ens.data.example import Example
from lora_ens.data.examples import Columns, read_examples
from lora_ens.data.tables.reading import open_table
from lora_ens.data.tables.writing import write_table


@pytest.fixture
def read(tmp_path):
    def pairs(name, content, encoding="utf-8", labelled=True, columns=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        found = (columns or Columns()).read(tmp_path / name, labelled=labelled)
        return [(own.prompt, *own.answers) for own in found]

    return pairs


WORDS = st.sampled_from(["question", "answer", "prompt", "label", "text", "pear", "a plum", "7"])


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=8), st.booleans(), st.sampled_from(",;\t"))
def test_no_data_row_is_taken_for_the_header(tmp_path_factory, rows, labelled, separator):
    path = tmp_path_factory.getbasetemp() / "indexed.csv"
    pd.DataFrame(rows, columns=["question", "label"]).to_csv(path, sep=separator)
    assert [own.prompt for own in Columns().read(path, labelled=labelled)] == [row[0] for row in rows]


@pytest.mark.parametrize(
    "content", [",said,kind\n0,Sit.,order\n1,Why?,question\n2,Go.,order\n", "said\na\nb\nc\nd\ntext\ne"]
)
def test_a_usual_name_among_the_data_does_not_hide_a_missing_column(read, content):
    with pytest.raises(LoraEnsError, match="no column 'prompt'; it has 'said'"):
        read("t.csv", content, labelled=False)


@pytest.mark.parametrize(
    "content",
    [
        "Prompt\nprompt,id\nWhy?,a\nHow?,b\n",
        "Exported,2026-03-01\nprompt,id\nWhy?,1\nHow?,2\n",
        "# From the desk, March\nprompt,id\nWhy?,a\nHow?,b\n",
        "My questions\nprompt\nWhy?\nHow?\n",
        "```csv\nprompt,id\nWhy?,a\nHow?,b\n```\n",
        "Batch\nprompt,id\nWhy?,a\nBatch\n\ufeffPrompt,ID\nHow?,b\n",
    ],
)
def test_titles_and_repeated_headers_are_no_rows(read, content):
    assert read("t.csv", content, labelled=False) == [("Why?",), ("How?",)]


def test_a_repeated_header_in_another_order_is_refused(read):
    with pytest.raises(LoraEnsError, match=r"Row 3 of .* another order"):
        read("t.csv", "prompt,answer\nWhy?,so\nanswer,prompt\nthus,How?\n")


def test_a_missing_header_is_named(read):
    with pytest.raises(LoraEnsError, match=r"it has 'Well, well, well' and 'glad'.*the header is missing"):
        read("t.tsv", "Well, well, well\tglad\nOh no\tsad\n")


@pytest.mark.parametrize("header", ["text,category", "instruction,output", "Input,Response", "text,label"])
def test_usual_names_need_no_flags(read, header):
    assert read("t.csv", f"{header}\nWhy?,so\n") == [("Why?", "so")]


def test_an_instructions_input_is_its_context():
    rows = [{"instruction": "Shorten.", "input": "A long day.", "output": "A day."}]
    assert read_examples(rows, labelled=True) == [Example("Shorten.", ("A day.",), "A long day.")]


def test_a_system_prompt_is_used(tmp_path):
    rows = [{"system": "", "prompt": "a"}, {"system": "Be brief.", "prompt": "b"}]
    assert [own.turns for own in read_examples(rows, labelled=False)] == [(), (("system", "Be brief."),)]
    write_table(tmp_path / "t.csv", ["system", "prompt"], lambda: rows)
    assert Columns(context_column="system").read(tmp_path / "t.csv", labelled=False)[1].context == "Be brief."


def test_only_columns_that_are_used_must_have_their_own_names(read, tmp_path):
    assert read("t.csv", "tag,prompt,tag,answer\nx,Why?,y,so\n") == [("Why?", "so")]
    assert [list(row.values()) for row in open_table(tmp_path / "t.csv", []).rows()] == [
        ["x", "Why?", "y", "so"]
    ]
    with pytest.raises(LoraEnsError, match="two columns named 'context'"):
        read("t.csv", "context,prompt,context,answer\nx,Why?,y,so\n")


@pytest.mark.parametrize(
    ("encoding", "prompt", "answer"),
    [
        ("gbk", "请问什么时候发货", "发货时间"),
        ("big5", "請問什麼時候出貨", "出貨時間"),
        ("shift_jis", "いつ届きますか", "配送について"),
        ("euc_kr", "언제 배송되나요", "배송 문의"),
        ("cp1251", "Когда придёт мой заказ?", "сроки"),
        ("cp1250", "Kdy přijde moje objednávka? Děkuji", "doručení"),
        ("cp1253", "Πότε θα έρθει η παραγγελία μου;", "παράδοση"),
        ("cp1252", "Is ½ of 3 \u00d7 4 naïve?", "§ 6"),
        ("utf-8", "It says encoding=latin-1 up top", "5 €"),
        ("utf-16", "Когда? 什么时候?", "é"),
    ],
)
def test_encodings(read, encoding, prompt, answer):
    assert read("t.csv", f"prompt,answer\n{prompt},{answer}\n", encoding) == [(prompt, answer)]


def test_a_guessed_encoding_is_named_and_can_be_overridden(read, caplog):
    content = "prompt,answer\nКогда придёт мой заказ?,сроки\n"  # noqa: RUF001
    read("t.csv", content, "cp1251")
    assert "as cp1251" in caplog.text and "--encoding" in caplog.text
    assert read("t.csv", content, "koi8-r", columns=Columns(encoding="koi8-r"))[0][1] == "сроки"
    with pytest.raises(LoraEnsError, match="encoding is 'runes'"):
        Columns(encoding="runes")


def test_one_stray_byte_does_not_garble_the_rest(read):
    with pytest.raises(LoraEnsError, match=r"not all utf-8 text: see .*Don.t.*--encoding"):
        read("t.csv", "prompt,answer\nÜber Köln,ja\n".encode() + b"Don\x92t,no\n")


@pytest.mark.parametrize(
    "prompts",
    [['"So it goes', "Fine", 'A 7" nail', "Done"], ['"So it goes', "Fine"], ['"Emma" is long', "Fine"]],
)
def test_quotes_in_a_tsv_that_has_no_quoting(read, prompts):
    content = "prompt\tanswer\n" + "".join(f"{prompt}\tx\n" for prompt in prompts)
    assert read("t.tsv", content) == [(prompt, "x") for prompt in prompts]


def test_quotes_that_enclose_part_of_a_cell_are_text(read):
    content = 'prompt,answer\n"Emma" is long,"yes, very"\n"Two\nlines",no\n'
    assert read("t.csv", content) == [('"Emma" is long', "yes, very"), ("Two\nlines", "no")]


def test_a_workbook_is_read_as_it_looks(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        draft, final = book.add_worksheet(), book.add_worksheet()
        for sheet, prompts in ((draft, "xyz"), (final, "abc")):
            sheet.write_row(2, 1, ["prompt", "answer"])
            sheet.write_column(3, 1, prompts)
            sheet.merge_range(3, 2, 4, 2, "both")
            sheet.write(5, 2, "one")
        final.activate()
        draft.hide()
    found = read_examples(tmp_path / "t.xlsx", labelled=True)
    assert found == [Example("a", ("both",)), Example("b", ("both",)), Example("c", ("one",))]


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_json_is_told_from_json_lines_by_its_content(read, name):
    rows = [{"prompt": "a", "answer": "b"}, {"prompt": "c", "answer": "d"}]
    for content in ("\n".join(map(json.dumps, rows)), json.dumps(rows), json.dumps(rows, indent=1)):
        assert read(name, content) == [("a", "b"), ("c", "d")]
    assert read(name, json.dumps(rows[0])) == [("a", "b")]


def test_json_values_have_one_spelling(read):
    values = ["true", '"true"', "false", "2.0", "2", '"2.0"']
    content = "".join(f'{{"prompt": "p", "answer": {value}}}\n' for value in values)
    assert [answer for _, answer in read("t.jsonl", content)] == ["true", "true", "false", "2", "2", "2.0"]


def test_line_breaks_and_accents_have_one_spelling(read):
    clean = {"prompt": "Où\nça ?", "answer": "là\nbas"}
    saved = {role: unicodedata.normalize("NFD", text).replace("\n", "\r\n") for role, text in clean.items()}
    assert read("t.jsonl", json.dumps(saved)) == [tuple(clean.values())]
    assert read_examples([saved], labelled=True) == read_examples([clean], labelled=True)


@given(
    st.lists(st.text("'=-+@ 1|", min_size=1).filter(str.strip), min_size=1), st.sampled_from([".csv", ".tsv"])
)
def test_guarded_text_is_read_back_as_it_was(tmp_path_factory, cells, ending):
    rows = [{"prompt": f"{cell}(x)", "n": "1"} for cell in cells if "'" not in cell.lstrip("'")]
    rows += [{"prompt": text, "n": "1"} for text in ("=SUM(A1)", "'-ing' ends it", "=cmd|' /C x'!A0")]
    write_table(path := tmp_path_factory.getbasetemp() / f"guarded{ending}", ["prompt", "n"], lambda: rows)
    assert list(open_table(path, []).rows()) == rows


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_a_file_that_changes_between_passes_is_refused(tmp_path, name):
    write_table(tmp_path / name, ["prompt"], lambda: [{"prompt": "a"}, {"prompt": "b"}])
    sheet = open_table(tmp_path / name, [])
    write_table(tmp_path / name, ["prompt"], lambda: [{"prompt": "b"}, {"prompt": "a"}])
    with pytest.raises(LoraEnsError, match="changed while it was being read"):
        list(sheet.rows())


LABELLED = datasets.Dataset.from_dict(
    {"text": ["a"], "label": [1]},
    datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])),
)


def test_class_labels_are_names_in_every_form(tmp_path):
    LABELLED.to_parquet(tmp_path / "t.parquet")
    for source in (LABELLED, LABELLED.to_iterable_dataset(), tmp_path / "t.parquet"):
        assert read_examples(source, labelled=True) == [Example("a", ("yes",))]


@pytest.mark.parametrize(
    ("ending", "asked"),
    [
        (":small", ("small", "train")),
        (":held", ("held",)),
        (":train[:10%]", ("train[:10%]",)),
        (":small:test[2:5]+train", ("small", "test[2:5]+train")),
    ],
)
def test_hub_configs_and_splits(monkeypatch, ending, asked):
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *config, split: {asked: LABELLED}[*config, split])
    assert read_examples(f"hub:me/qa{ending}", labelled=True) == [Example("a", ("yes",))]


def test_a_mistyped_hub_name_is_not_found(monkeypatch):
    def absent(*_, **__):
        raise RepositoryNotFoundError("404", response=httpx.Response(404, request=httpx.Request("GET", "/")))

    monkeypatch.setattr(huggingface_hub, "dataset_info", absent)
    with pytest.raises(LoraEnsError, match="me/qz was not found"):
        read_examples("hub:me/qz", labelled=True)
