"""From an example's text to the tokens that members read and write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from lora_ens.errors import LoraEnsError
from lora_ens.examples import Example
from lora_ens.language.tree import Tokens

# Far above any tokenizer's average. Past it, text is refused without the time to tokenise it.
MAX_CHARACTERS_PER_POSITION = 200


@dataclass(frozen=True)
class Template:
    """`{context}{after_context}` `{marker}` `{space}{prompt}{after_prompt}` `{space}{answer}` end marker.

    The five pieces are tokenised apart, so no token straddles two and no text can move a boundary.
    """

    after_context: str = "\n"
    marker: str = "Question:"
    space: str = " "
    after_prompt: str = "\nAnswer:"


VERBATIM = Template("", "", "", "")


class Prompt(NamedTuple):
    frozen: Tokens  # read by the bare backbone, once for all members
    adapted: Tokens  # read by each member

    @property
    def length(self) -> int:
        return len(self.frozen) + len(self.adapted)


class Encoder:
    """Applies a template. `invocation` is where Activated LoRA starts; None adapts every token."""

    def __init__(self, tokenizer: Any, positions: int, template: Template, invocation: Tokens | None) -> None:
        self.tokenizer, self.positions = tokenizer, positions
        self.template, self.invocation = template, invocation
        self.end: int = tokenizer.eos_token_id
        self.marker = self._tokens(template.marker)
        self._start = tuple(token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id)
        self.piece = cache(lambda token: tokenizer.decode([token], clean_up_tokenization_spaces=False))

    def prompts(self, examples: Sequence[Example]) -> list[Prompt]:
        template = self.template
        context_tokens = cache(
            lambda text: self._start + self._tokens(text and text + template.after_context)
        )
        prompts = []
        for number, example in enumerate(examples, 1):
            self._refuse_huge(number, example.context, example.prompt)
            context = context_tokens(example.context)
            question = self.marker + self._tokens(template.space + example.prompt + template.after_prompt)
            self._refuse_long(number, len(context) + len(question), "context and prompt")
            prompts.append(self._split(number, context, question))
        return prompts

    def answers(self, texts: Sequence[str], prompts: Sequence[Prompt]) -> list[Tokens]:
        """Each answer with its end marker."""
        answers = []
        for number, (text, prompt) in enumerate(zip(texts, prompts), 1):
            self._refuse_huge(number, text)
            tokens = self._tokens(text and self.template.space + text)
            self._refuse_long(number, prompt.length + len(tokens), "context, prompt and answer")
            answers.append((*tokens, self.end))
        return answers

    def text(self, answer: Tokens) -> str:
        written = answer[:-1] if answer[-1] == self.end else answer
        decoded = self.tokenizer.decode(list(written), clean_up_tokenization_spaces=False)
        return decoded.removeprefix(self.template.space)

    def _tokens(self, text: str) -> Tokens:
        # Splitting special tokens keeps a typed "<|endoftext|>" ordinary text.
        return tuple(
            self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        )

    def _split(self, number: int, context: Tokens, question: Tokens) -> Prompt:
        if self.invocation is None:
            return Prompt((), context + question)
        if self.invocation == self.marker:
            return Prompt(context, question)
        # Someone else's Activated LoRA: follow PEFT, which starts at the last occurrence.
        tokens, size = context + question, len(self.invocation)
        for start in range(len(tokens) - size, -1, -1):
            if tokens[start : start + size] == self.invocation:
                return Prompt(tokens[:start], tokens[start:])
        raise LoraEnsError(
            f"Example {number} lacks {self.tokenizer.decode(list(self.invocation))!r}, where these Activated "
            "LoRA adapters start. Put it in the prompt; without it no adapter would act."
        )

    def _refuse_huge(self, number: int, *texts: str) -> None:
        if (characters := sum(map(len, texts))) > self.positions * MAX_CHARACTERS_PER_POSITION:
            raise LoraEnsError(
                f"Example {number} is too long: it has {characters:,} characters, and the backbone reads "
                f"at most {self.positions:,} tokens. Shorten it."
            )

    def _refuse_long(self, number: int, tokens: int, what: str) -> None:
        if tokens > self.positions:
            raise LoraEnsError(
                f"Example {number} is too long: its {what} take {tokens:,} tokens with the template, "
                f"and the backbone reads at most {self.positions:,}. Shorten it."
            )
