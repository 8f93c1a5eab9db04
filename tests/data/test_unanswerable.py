"""Examples that their contexts do not answer, and windows of long contexts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ens import LoraEnsError
from lora_ens.data import NO_ANSWER, Columns, Example, is_right, matcher, read_examples, without_answer
from lora_ens.data.spans import are_extracts, are_spans, sentences, spans_of
from lora_ens.data.unanswerable import make_unanswerable
from lora_ens.data.windows import Windows

texts = st.text("ab1 .\nZ北。", max_size=300)
NAMES = ["Ada", "Ben", "Cleo", "Dov", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jo", "Kai", "Lea"]


def invoice(n, prompt):
    return Example(prompt, (f"{n}75",), f"{NAMES[n]} sent this invoice. The total is {n}75. Pay it soon.")


def test_half_are_moved_to_another_context_and_half_lose_their_sentence():
    examples = [invoice(n, f"What does {name} charge?") for n, name in enumerate(NAMES)]
    made, by_prompt = make_unanswerable(examples, 8), {own.prompt: own for own in examples}
    assert sum(own.context in {e.context for e in examples} for own in made) == 4 and len(made) == 8
    for own in made:
        assert own.answers == NO_ANSWER and by_prompt[own.prompt].answers[0] not in own.context


@pytest.mark.parametrize("prompt", ["What is the total?", "What is the total, part {}?"])
def test_a_prompt_that_fits_every_context_is_never_moved(prompt):
    made = make_unanswerable([invoice(n, prompt.format(n)) for n in range(12)], 12)
    assert len(made) == 12 and not any("total" in own.context for own in made)


def test_every_gold_answer_goes_and_a_lone_sentence_gives_nothing():
    example = Example("Who?", ("Ada", "Dr Hart"), "J. Ada came. It rained.\nDr Hart left. So did ADA.")
    assert without_answer(example).context == "It rained."
    assert without_answer(Example("Who?", ("Ada",), "Ada came.")) is None
    assert without_answer(Example("Who?", ("Ben",), "Ada came. It rained.")) is None


def test_answers_count_as_spans_only_as_whole_words():
    assert spans_of("no, not 1843 or 18", "no") == [(0, 2)] and spans_of("1843 or 18", "18") == [(8, 10)]
    assert spans_of("他住在北京市", "北京") == [(3, 5)]
    assert not are_extracts([("It does not fit.", "no")])
    assert are_extracts([("to PARIS", "Paris")]) and not are_spans([("to PARIS", "Paris")])


@pytest.mark.parametrize("empty", ["", None, [], {"text": []}])
def test_an_empty_answer_means_none_only_where_answers_come_from_contexts(empty):
    def rows(answer, context="Ada came."):
        asked = {"context": "Ada came.", "prompt": "Who?", "answer": answer}
        return [asked, {"context": context, "prompt": "Why?", "answer": empty}]

    assert read_examples(rows("Ada"), labelled=True)[1].answers == NO_ANSWER
    for gap in (rows("positive"), rows("Ada", "")):
        with pytest.raises(LoraEnsError, match="Example 2 has an empty answer"):
            read_examples(gap, labelled=True)


def test_squad_2_is_read(shared_data):
    examples = Columns().read(shared_data / "squad/dev-v2.0-subset10.json.gz", labelled=True)
    assert (len(examples), sum(own.answers == NO_ANSWER for own in examples)) == (3633, 1906)


def test_only_an_empty_answer_matches_no_answer():
    assert is_right(matcher("squad"), "", NO_ANSWER) and not is_right(matcher("squad"), "the", NO_ANSWER)


@given(texts.filter(bool), st.integers(3, 80))
def test_windows_cover_the_context_and_split_no_short_sentence(context, size):
    spans = Windows(context, size).spans
    assert {n for span in spans for n in range(*span)} == set(range(len(context)))
    assert all(0 < end - start <= size for start, end in spans)
    for first, last in sentences(context):
        assert last - first > size * 2 // 3 or any(start <= first and last <= end for start, end in spans)


def test_a_prompt_reads_the_windows_with_its_words_or_else_all():
    context = " ".join(f"Shed {n} holds coal." for n in range(100, 400)).replace(
        "321 holds coal", "321 has oats"
    )
    windows = Windows(context, 120)
    likely = windows.likely("Which shed has oats, 321?")
    assert len(likely) <= 3 and "oats" in context[slice(*next(iter(likely)))]
    assert list(windows.likely("Why?")) == windows.spans
