"""A prediction for each prompt: every member decodes a draft, one draft wins, and every member scores it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lora_ens.confidence.measures import Evidence
from lora_ens.data import seed_for, stream
from lora_ens.data.structure import Structure, canonical, parsed
from lora_ens.data.tokenization.template import Prompt
from lora_ens.engine.batching import Bundle
from lora_ens.engine.head import TokenScore
from lora_ens.inference.constraint import Constraint
from lora_ens.inference.decoding import RUNNER_UP_TOKENS, Decoder, RunnerUp, decode
from lora_ens.inference.extractive.cues import text_cues
from lora_ens.inference.extractive.reading import Extraction
from lora_ens.inference.prediction import ANSWER_LOGIT, Prediction
from lora_ens.inference.recording import Recorder
from lora_ens.inference.runner import Runner, Trees
from lora_ens.inference.scoring import Scoring
from lora_ens.inference.structured.fields import voted
from lora_ens.inference.structured.grammar import Grammar
from lora_ens.inference.voting import Candidate
from lora_ens.settings import AnswerSettings

SAMPLES_OF_ONE_MODEL = 10
# Most answers end well before max_new_tokens. Batches are planned for this many tokens an answer, and
# planned again for more if the cache fills; seeds belong to prompts, so that changes no result.
EXPECTED_ANSWER_TOKENS = 12


class _CacheFull(Exception):
    """Its argument is the length that the longest answer had reached."""


@dataclass
class Generation:
    runner: Runner
    recorder: Recorder
    settings: AnswerSettings
    rank: Callable[..., list[Candidate]]
    extraction: Extraction | None
    structure: Structure | None = None
    runners_up: int = 0  # further answers from a context, which the last member writes

    def run(self, prompts: Sequence[Prompt]) -> Iterator[dict[int, Prediction]]:
        """Yield each batch's predictions under their prompts' indices."""
        left, expected = set(range(len(prompts))), EXPECTED_ANSWER_TOKENS
        further = math.ceil(self.runners_up * RUNNER_UP_TOKENS / len(self.runner.members))  # for each member
        while indices := sorted(left):
            waiting = [prompts[index] for index in indices]
            rooms = [self._room(prompt) for prompt in waiting]
            answer_tokens = [self._samples * min(room, expected) + further for room in rooms]
            self.runner.aim_for((sum(own.length for own in waiting) + sum(answer_tokens)) / len(waiting))
            try:
                for batch in self.runner.batches(waiting, answer_tokens):
                    done = self._run_batch(waiting, batch, may_replan=expected < max(rooms))
                    left -= {indices[index] for index in done}
                    yield {indices[index]: prediction for index, prediction in done.items()}
            except _CacheFull as full:
                expected = 2 * max(expected, *full.args)

    @property
    def _samples(self) -> int:
        return SAMPLES_OF_ONE_MODEL if self.settings.estimator == "single_sampled" else 1

    def _room(self, prompt: Prompt) -> int:
        # An answer's last token is never an input, so it needs no position.
        room = self.runner.backbone.positions - prompt.length + 1
        return min(room, self.settings.max_new_tokens or room)

    def _run_batch(
        self, prompts: Sequence[Prompt], batch: list[Bundle], may_replan: bool
    ) -> dict[int, Prediction]:
        settings = self.settings
        drafts: dict[int, list[Prediction]] = {index: [] for bundle in batch for index in bundle.indices}
        further: dict[int, list[Prediction]] = {index: [] for index in drafts}
        known: dict[Prediction, list[TokenScore]] = {}
        constraints = {index: self._constraint(prompts[index]) for index in drafts}
        for trees in self.runner.trees(batch):
            for index, own in self._decode(prompts, trees, constraints, may_replan):
                if isinstance(own, RunnerUp):
                    if self._is_new(own, [*drafts[index], *further[index]]):
                        further[index].append(self._draft(prompts[index], own))
                    continue
                drafts[index].append(draft := self._draft(prompts[index], own))
                if self.extraction and self.extraction.no_answer:
                    empty = np.clip(np.exp(own.empty_logprob), 1e-6, 1 - 1e-6)
                    draft.measures[ANSWER_LOGIT] = float(np.log((1 - empty) / empty))
                known[draft] = own.scores

        entries = []
        for index, written in drafts.items():
            ties = stream(settings.seed, prompts[index]) if settings.sampling_temperature else None
            ranked = self.rank(written, ties=ties, runners_up=further[index])
            ranked = ranked[: None if settings.choose == "likelihood" else 1]
            if isinstance(grammar := constraints[index], Grammar) and not settings.choose:
                ranked = [self._by_field(ranked[0], written, grammar, self._room(prompts[index]))]
            entries += [(index, entry) for entry in ranked]
        answers = [tuple(entry.draft.token_ids) for _, entry in entries]
        scoring = Scoring(
            [prompts[n] for n, _ in entries], answers, [known.get(e.draft, []) for _, e in entries]
        )
        scored = scoring.on_trees(self.runner, [trees[n] for n, _ in entries]) or scoring.afresh(self.runner)

        candidates: dict[int, list[Prediction]] = {index: [] for index in drafts}
        for (index, entry), answer, found in zip(entries, answers, scored):
            record = self.recorder.record(prompts[index], answer, replace(found, votes=entry.votes))
            candidates[index].append(replace(record, measures=record.measures | entry.shares))
        return {
            index: replace(self._winner(own, drafts[index]), runners_up=further[index])
            for index, own in candidates.items()
        }

    def _is_new(self, decoder: Decoder, found: list[Prediction]) -> bool:
        """Whether it wrote a whole answer, and not one that other tokens have spelt already."""
        encoder, tokens = self.recorder.encoder, tuple(step[0] for step in decoder.steps)
        return tokens[-1] == encoder.end and encoder.text(tokens) not in {"", *(own.answer for own in found)}

    def _draft(self, prompt: Prompt, decoder: Decoder) -> Prediction:
        tokens, logprobs, entropy = zip(*decoder.steps)
        evidence = Evidence.of_one_member(np.array(logprobs), np.array(entropy))
        draft, texts = self.recorder.record(prompt, tokens, evidence), self.recorder.texts[prompt]
        return draft if self.structure else replace(draft, cues=text_cues(*texts, draft.answer))

    def _by_field(
        self, winner: Candidate, drafts: list[Prediction], grammar: Grammar, room: int
    ) -> Candidate:
        """The record that the members' votes on each field make, if the schema allows it."""
        whole = [own for own in sorted(drafts, key=lambda own: -own.likelihood) if not own.cut_off]
        if not (records := [record for own in whole if (record := parsed(own.answer)) is not None]):
            return winner
        if (record := voted(records)) in records:
            draft = next(own for own in whole if parsed(own.answer) == record)
            return winner._replace(draft=draft, votes=records.count(record) / len(drafts))
        [tokens] = self.recorder.encoder.answers([canonical(record)])
        if len(tokens) > room or not grammar.allows(tokens):
            return winner
        return winner._replace(draft=replace(winner.draft, token_ids=list(tokens)), votes=0)

    def _decode(
        self, prompts: Sequence[Prompt], trees: Trees, constraints: dict[int, Any], may_replan: bool
    ) -> list[tuple[int, Decoder]]:
        runner, distinct, decoders = self.runner, dict.fromkeys(trees.values()), []
        for index, tree in trees.items():
            prompt = prompts[index]
            prompt_seed, source = seed_for(self.settings.seed, prompt), prompt.frozen + prompt.adapted
            for member, trie in tree.tries.items():
                [node] = trie.add(prompt.adapted, wanted=1)
                for sample in range(self._samples):
                    random = stream(prompt_seed, runner.stack.members[member].name, sample)
                    own = Decoder(trie, [node], self._room(prompt), random, source, constraints[index])
                    decoders.append((index, own))

        last, voters = runner.members[-1], len(decoders)
        decoders += [
            (index, RunnerUp.beside(own))
            for index, own in decoders
            if own.trie is trees[index].tries.get(last)
            for _ in range(self.runners_up)
        ]

        def step() -> None:
            if may_replan and not runner.fits(distinct):
                raise _CacheFull(max(len(own.steps) for _, own in decoders))
            runner.forward(distinct)

        one_each = self._samples == 1 and voters == len(trees) * len(runner.members)
        members = len(runner.members) if one_each else None
        decode(
            runner.backbone, [own for _, own in decoders], self.settings.sampling_temperature, step, members
        )
        return decoders

    def _constraint(self, prompt: Prompt) -> Constraint | Grammar | None:
        if self.structure:
            return Grammar(self.recorder.encoder, self.structure, self.recorder.read(prompt))
        if not self.extraction:
            return None
        return Constraint(
            self.recorder.encoder, self.recorder.texts[prompt][0] if self.extraction.spans else None
        )

    def _winner(self, candidates: list[Prediction], drafts: list[Prediction]) -> Prediction:
        record = max(candidates, key=lambda own: own.measures["log_likelihood"])
        measures = dict(record.measures)
        if self._samples > 1:  # the paper's second estimator is a spread over samples, not over members
            likelihoods = np.array([draft.likelihood for draft in drafts])
            measures |= {"likelihood": float(likelihoods.mean()), "disagreement": float(likelihoods.std())}
        if ANSWER_LOGIT in drafts[0].measures:
            measures[ANSWER_LOGIT] = float(np.mean([draft.measures[ANSWER_LOGIT] for draft in drafts]))
        return replace(record, measures=measures, drafts=drafts, candidates=candidates)
