"""From an example's text to the tokens that members read and write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from lora_ens.data.chat import USER, Turn
from lora_ens.data.example import Example
from lora_ens.data.tokenization import Tokens, common_start
from lora_ens.data.tokenization.chat import SLOT, Chat, rendered
from lora_ens.data.tokenization.excerpt import LongContext
from lora_ens.data.tokenization.pieces import Pieces, adds_space
from lora_ens.errors import LoraEnsError

# Far above any tokenizer's average. Past it, text is refused without the time to tokenise it.
MAX_CHARACTERS_PER_POSITION = 200
MAX_CONTEXT_CHARACTERS = 1_000_000
MIN_EXCERPT_TOKENS = 16


@dataclass(frozen=True)
class Template:
    """opening | context, after_context | marker | space, prompt, after_prompt | closing | answer.

    The pieces are tokenised apart, so no token straddles two and no text can move a boundary. Only
    `opening` and `closing`, a chat template's two halves, may hold special tokens. An answer follows a
    `space` unless there is a `closing`, and ends with the end marker.
    """

    after_context: str = "\n"
    marker: str = "Question:"
    space: str = " "
    after_prompt: str = "\nAnswer:"
    opening: str = ""
    closing: str = ""
    joined: bool = False  # pieces get the tokens that they have in the whole text; see `Pieces`
    special: bool = False  # the user writes the template, so a prompt is one piece with its special tokens
    # With `chat`, an example is a conversation, which `Chat` renders; its answer follows `before_reply`.
    chat: bool = False
    thinking: bool = False
    before_reply: str = ""

    @classmethod
    def for_tokenizer(cls, tokenizer: Any, chat: bool) -> "Template":
        """With `chat`, one user turn in the tokenizer's chat template, if it has one."""
        plain = cls(joined=True)
        if not (chat and tokenizer.chat_template):
            return plain
        opening, _, closing = rendered(tokenizer, [Turn(USER, SLOT)]).partition(SLOT)
        return replace(plain, after_prompt="", opening=opening, closing=closing) if closing else plain

    def reads_like(self, other: "Template", tokenizer: Any) -> bool:
        matters = adds_space(tokenizer) or self.opening.endswith(" ")
        return self == (other if matters else replace(other, joined=self.joined))

    @property
    def before_answer(self) -> str:
        return self.before_reply if self.chat else "" if self.closing else self.space

    def as_read(self, example: Example) -> Example:
        """In a conversation, a context follows its prompt in the user's turn, as Alpaca's input does."""
        if not (self.chat and example.context):
            return example
        return replace(example, prompt=f"{example.prompt}\n{example.context}", context="")


VERBATIM = Template("", "", "", "", joined=True, special=True)


class Prompt(NamedTuple):
    frozen: Tokens  # read by the bare backbone, once for all members
    adapted: Tokens  # read by each member

    @property
    def length(self) -> int:
        return len(self.frozen) + len(self.adapted)


class Encoder:
    """Applies a template. `invocation` is where Activated LoRA starts; None adapts every token.

    A context that leaves no room for `answer_tokens` is cut to the excerpt that best matches its prompt.
    `pause` is called before each example.
    """

    def __init__(
        self,
        tokenizer: Any,
        positions: int,
        template: Template,
        invocation: Tokens | None,
        answer_tokens: int = 0,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        self.tokenizer, self.positions, self.pause = tokenizer, positions, pause
        self.template, self.invocation = template, invocation
        self.reserved = min(answer_tokens, positions // 2)
        self.end: int = tokenizer.eos_token_id
        self._pieces = pieces = Pieces(tokenizer, template.joined)
        self._tokens = pieces.later
        self.marker, self._closing = (
            pieces.later(template.marker),
            pieces.later(template.closing, special=True),
        )
        # A space at the opening's end belongs to the next word's token.
        opening = template.opening.rstrip(" ") if template.joined else template.opening
        self._lead = template.opening[len(opening) :]
        begin = tuple(n for n in tokenizer.encode("")[:1] if n == tokenizer.bos_token_id)
        self._start = pieces.first(opening, special=True) or begin
        self._chat = Chat(tokenizer, bool(template.closing), template.thinking)
        self._begin = () if template.closing else begin
        self.piece = cache(lambda token: pieces.text((token,)))
        self.excerpts: dict[int, tuple[int, int]] = {}  # of the last `prompts`: index -> characters kept

    def prompts(self, examples: Sequence[Example], first: int = 1) -> list[Prompt]:
        """Errors number the examples from `first`."""
        template, prompts, self.excerpts = self.template, [], {}
        whole = cache(lambda text: self._start + self._first(text and text + template.after_context))
        long, after = lru_cache(16)(self._long), self._tokens(template.after_context)
        cut = cache(lambda tokens: self._start + tokens + after)  # equal excerpts are held once
        for index, example in enumerate(examples):
            self.pause()
            number = first + index
            _refuse_huge(number, "prompt", example.prompt, self.positions * MAX_CHARACTERS_PER_POSITION)
            _refuse_huge(number, "context", example.context, MAX_CONTEXT_CHARACTERS)
            if template.chat or example.turns:
                prompts.append(self._conversation(number, template.as_read(example)))
                continue
            context, question = whole(example.context), self.question(example)
            if template.special and len(own := self._verbatim(example)) <= self.positions - self.reserved:
                context, question = (), own
            room = self.positions - self.reserved - len(question)
            if len(context) > room >= len(cut(())) + MIN_EXCERPT_TOKENS:
                text = long(example.context)
                kept = text.best([self._word(token) for token in question], room - len(cut(())))
                context, spans = cut(text.tokens[kept]), text.spans[kept]
                self.excerpts[index] = spans[0][0], spans[-1][1]
            self._refuse_long(number, len(context) + len(question), "context and prompt")
            prompts.append(self._split(number, context, question))
        return prompts

    def _conversation(self, number: int, example: Example) -> Prompt:
        if not self.template.chat:
            raise LoraEnsError(
                f"Example {number} has a system prompt or earlier turns, and these members were not trained "
                "on conversations. Send one prompt, or train new members on chat data."
            )
        turns = [*example.turns, Turn(USER, example.prompt)]
        whole = "".join(own.content for own in turns)
        _refuse_huge(number, "conversation", whole, self.positions * MAX_CHARACTERS_PER_POSITION)
        self._refuse_long(number, len(tokens := self._begin + self._chat.tokens(turns, number)), "messages")
        return self._split(number, (), tokens)

    def answers(self, texts: Sequence[str]) -> list[Tokens]:
        """Each answer with its end marker."""
        for number, text in enumerate(texts, 1):
            _refuse_huge(number, "answer", text, self.positions * MAX_CHARACTERS_PER_POSITION)
        return [(*self.continuation(text, first=True), self.end) for text in texts]

    def continuation(self, text: str, first: bool) -> Tokens:
        """Of a part of an answer."""
        return self._tokens(text and self.template.before_answer * first + text)

    def require_room(self, prompts: Sequence[Prompt], answers: Sequence[Tokens], first: int = 1) -> None:
        for number, (prompt, answer) in enumerate(zip(prompts, answers), first):
            self._refuse_long(number, prompt.length + len(answer) - 1, "context, prompt and answer")

    def _first(self, text: str) -> Tokens:
        """Of the first piece after any opening."""
        return self._tokens(text and self._lead + text) if self.template.opening else self._pieces.first(text)

    def question(self, example: Example) -> Tokens:
        template = self.template
        # Where Activated LoRA starts, the marker must have the same tokens in every example.
        marker = self.marker if example.context or self.invocation else self._first(template.marker)
        asked = self._tokens(template.space + example.prompt + template.after_prompt, template.special)
        return marker + asked + self._closing

    def answer_marker(self) -> Tokens:
        """The tokens that end every prompt, whatever its text ends in. Empty if there are none."""
        if self.template.chat or self.template.closing:
            return self._chat.assistant_marker()
        endings = [self.question(Example(text))[::-1] for text in ("a", "a?", "a \n")]
        return endings[0][: common_start(*endings)][::-1]

    def _verbatim(self, example: Example) -> Tokens:
        tokens = self._pieces.first(example.context + example.prompt, special=True)
        return tokens if tokens[: len(self._start)] == self._start else self._start + tokens

    def _word(self, token: int) -> str:
        return self.piece(token).strip().casefold()

    def _long(self, text: str) -> LongContext:
        encoded = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        tokens = tuple(encoded["input_ids"])
        return LongContext(tokens, encoded["offset_mapping"], [self._word(token) for token in tokens])

    def text(self, answer: Tokens) -> str:
        written = answer[:-1] if answer[-1] == self.end else answer
        return self._pieces.text(written).removeprefix(self.template.before_answer)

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

    def _refuse_long(self, number: int, tokens: int, what: str) -> None:
        if tokens > self.positions:
            raise LoraEnsError(
                f"Example {number} is too long: its {what} take {tokens:,} tokens with the template, "
                f"and the backbone reads at most {self.positions:,}. Shorten it."
            )


def _refuse_huge(number: int, what: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise LoraEnsError(
            f"Example {number} is too long: its {what} has {len(text):,} characters, and the limit is "
            f"{limit:,}. Shorten it."
        )
