"""One call of `predict` or `score`: batches within the memory bound, written, voted on and judged."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lora_ens.calibration import Calibrator
from lora_ens.config import AnswerSettings
from lora_ens.examples import Example
from lora_ens.language.arena import Arena
from lora_ens.language.backbone import Backbone
from lora_ens.language.batching import Bundle, bundles, pack
from lora_ens.language.choosing import among
from lora_ens.language.decoding import Draft, write
from lora_ens.language.discarding import Trimmer
from lora_ens.language.forward import Contexts, pass_tokens, read_in_passes
from lora_ens.language.head import Verdict
from lora_ens.language.judging import Judging
from lora_ens.language.recording import Recorder
from lora_ens.language.stack import Stack
from lora_ens.language.template import Encoder, Prompt
from lora_ens.language.tree import Tokens, Tree
from lora_ens.language.voting import Candidate, rank
from lora_ens.matching import Same
from lora_ens.prediction import Prediction
from lora_ens.seeds import seed_for, stream
from lora_ens.uncertainty import Evidence

SAMPLES_OF_ONE_MODEL = 10
BATCH_TOKENS, ACCELERATOR_BATCH_TOKENS = 4096, 32768
# On a CPU, this many answers at a time come near the products' full speed. More would mainly take memory.
ANSWERS_AT_A_TIME, MIN_BATCH_TOKENS = 52, 1024
# Most answers end well before max_new_tokens. Batches are planned for this many tokens an answer, and
# planned again for more if the cache fills; seeds belong to prompts, so that changes no result.
EXPECTED_ANSWER_TOKENS = 12
PASS_SHARE = 0.5  # of a batch's tokens: the most in one pass on a CPU, as its activations take memory too
HOLES_SHARE = 0.4  # of the cache's size: what the holes that passing tensors leave in the heap may take

Ranking = Callable[..., list[Candidate]]
Trees = dict[int, Tree]  # by the index of a prompt


class _CacheFull(Exception):
    """The answers ran longer than the batch was planned for."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens  # that the longest had reached


class Answering:
    def __init__(self, backbone: Backbone, stack: Stack, encoder: Encoder, settings: AnswerSettings) -> None:
        self.backbone, self.stack, self.encoder, self.settings = backbone, stack, encoder, settings
        self.members = range(len(stack.members) if settings.estimator == "ensemble" else 1)
        self.samples = SAMPLES_OF_ONE_MODEL if settings.estimator == "single_sampled" else 1
        self.contexts = Contexts(backbone)
        self.limit = settings.batch_tokens or (ACCELERATOR_BATCH_TOKENS if backbone.paged else BATCH_TOKENS)
        self.aim = self.limit  # the tokens that batches are planned for
        self.arena = Arena(backbone, self.limit)
        self.trimmer = Trimmer()
        self.recorder = Recorder(encoder)

    def encode(self, examples: Sequence[Example], first: int = 1) -> list[Prompt]:
        prompts = self.recorder.prompts(examples, first)
        if choices := self.settings.choices:
            self.encoder.require_room(
                prompts, [max(self.encoder.answers(choices), key=len)] * len(prompts), first
            )
        return prompts

    def predict(
        self, prompts: Sequence[Prompt], same: Same, chooser: Calibrator | None
    ) -> Iterator[dict[int, Prediction]]:
        """Yield each batch's predictions under their prompts' indices."""
        ranking = partial(rank, same=same, chooser=chooser)
        left, expected = set(range(len(prompts))), EXPECTED_ANSWER_TOKENS
        while left:
            indices = sorted(left)
            waiting = [prompts[index] for index in indices]
            rooms = [self._room(prompt) for prompt in waiting]
            answer_tokens = [self.samples * min(room, expected) for room in rooms]
            self._set_aim(waiting, answer_tokens)
            try:
                for batch in self._batches(waiting, answer_tokens):
                    done = self._predict_batch(waiting, batch, ranking, may_replan=expected < max(rooms))
                    left -= {indices[index] for index in done}
                    yield {indices[index]: prediction for index, prediction in done.items()}
            except _CacheFull as full:
                expected = 2 * max(expected, full.tokens)

    def score(self, prompts: Sequence[Prompt], answers: Sequence[Tokens]) -> Iterator[dict[int, Prediction]]:
        for evidence in self._judge_afresh(prompts, answers):
            yield {
                index: self.recorder.record(prompts[index], answers[index], found)
                for index, found in evidence.items()
            }

    def choose(
        self, prompts: Sequence[Prompt], choices: Sequence[str], trained: bool
    ) -> Iterator[dict[int, Prediction]]:
        """Score every choice after each prompt. They share the prompt's nodes, so it is read once."""
        answers, count = self.encoder.answers(choices), len(choices)
        waiting: dict[int, dict[int, Evidence]] = {}

        def record(choice: int, evidence: Evidence) -> Prediction:
            return self.recorder.prediction(answers[choice], evidence)

        for evidence in self._judge_afresh([p for p in prompts for _ in choices], answers * len(prompts)):
            for index, found in evidence.items():
                prompt, choice = divmod(index, count)
                waiting.setdefault(prompt, {})[choice] = self.recorder.with_texts(
                    prompts[prompt], answers[choice], found
                )
            whole = {index: waiting.pop(index) for index in list(waiting) if len(waiting[index]) == count}
            yield {
                index: among(choices, [own[n] for n in range(count)], record, answers if trained else None)
                for index, own in whole.items()
            }

    def _room(self, prompt: Prompt) -> int:
        # An answer's last token is never read, so it needs no position.
        room = self.backbone.positions - prompt.length + 1
        return min(room, self.settings.max_new_tokens or room)

    def _set_aim(self, prompts: Sequence[Prompt], answer_tokens: Sequence[int]) -> None:
        if not (self.settings.batch_tokens or self.backbone.paged):
            mean = (sum(prompt.length for prompt in prompts) + sum(answer_tokens)) / len(prompts)
            self.aim = min(self.limit, max(MIN_BATCH_TOKENS, int(ANSWERS_AT_A_TIME * mean)))

    def _batches(self, prompts: Sequence[Prompt], answer_tokens: Sequence[int]) -> Iterator[list[Bundle]]:
        limit, members = self.aim, len(self.members)
        planned = bundles(prompts, answer_tokens, limit // members)
        return pack(planned, lambda bundle: len(bundle.frozen) + members * bundle.lane_tokens, limit)

    def _plant(self, batch: Sequence[Bundle]) -> Iterator[Trees]:
        """Empty trees for all members or, where their caches would pass the bound, for a group at a time."""
        self.contexts.hold(bundle.frozen for bundle in batch)
        size = max(1, self.limit // sum(bundle.lane_tokens for bundle in batch))
        for start in range(0, len(self.members), size):
            trees: Trees = {}
            for bundle in batch:
                tree = Tree(self.members[start : start + size], self.contexts[bundle.frozen])
                trees |= dict.fromkeys(bundle.indices, tree)
            yield trees

    def _fits(self, trees: Collection[Tree]) -> bool:
        return sum(tree.held for tree in trees) <= self.limit

    def _read(self, trees: Collection[Tree], last: bool = False) -> None:
        """`last`: nothing more will be added to these trees."""
        most = pass_tokens(self.backbone)
        if self.backbone.paged:
            return read_in_passes(self.backbone, self.stack, trees, most)
        self._trim()
        self.arena.place(trees, last)
        read_in_passes(self.backbone, self.stack, trees, min(most, math.ceil(PASS_SHARE * self.aim)))
        self._trim()

    def _trim(self) -> None:
        size = self.arena.token_bytes
        self.trimmer.allow(HOLES_SHARE * self.aim * size, self.arena.touched * size)

    def _predict_batch(
        self, prompts: Sequence[Prompt], batch: Sequence[Bundle], ranking: Ranking, may_replan: bool
    ) -> dict[int, Prediction]:
        settings = self.settings
        drafts: dict[int, list[Prediction]] = {index: [] for bundle in batch for index in bundle.indices}
        known: dict[Prediction, list[Verdict]] = {}
        for trees in self._plant(batch):
            for index, draft, verdicts in self._write(prompts, trees, may_replan):
                drafts[index].append(draft)
                known[draft] = verdicts

        entries = []
        for index, own in drafts.items():
            ties = stream(settings.seed, prompts[index]) if settings.sampling_temperature else None
            ranked = ranking(own, ties=ties)
            entries += [
                (index, entry) for entry in (ranked if settings.choose == "likelihood" else ranked[:1])
            ]
        answers = [tuple(entry.draft.token_ids) for _, entry in entries]
        judging = Judging(
            [prompts[index] for index, _ in entries], answers, [known[entry.draft] for _, entry in entries]
        )
        evidence = self._judge_written(judging, [trees[index] for index, _ in entries])

        candidates: dict[int, list[Prediction]] = {index: [] for index in drafts}
        for (index, entry), answer, found in zip(entries, answers, evidence):
            candidates[index].append(
                self.recorder.record(prompts[index], answer, replace(found, votes=entry.votes))
            )
        return {index: self._chosen(own, drafts[index]) for index, own in candidates.items()}

    def _write(
        self, prompts: Sequence[Prompt], trees: Trees, may_replan: bool
    ) -> Iterator[tuple[int, Prediction, list[Verdict]]]:
        drafts = []
        for index, tree in trees.items():
            prompt = prompts[index]
            prompt_seed, source = seed_for(self.settings.seed, prompt), prompt.frozen + prompt.adapted
            for member, lane in tree.lanes.items():
                [node] = lane.add(prompt.adapted, wanted=1)
                for sample in range(self.samples):
                    own = stream(prompt_seed, self.stack.members[member].name, sample)
                    drafts.append((index, Draft(lane, [node], self._room(prompt), own, source)))
        distinct = dict.fromkeys(trees.values())

        def read() -> None:
            if may_replan and not self._fits(distinct):
                raise _CacheFull(max(len(draft.steps) for _, draft in drafts))
            self._read(distinct)

        one_each = self.samples == 1 and len(drafts) == len(trees) * len(self.members)
        members = len(self.members) if one_each else None
        write(
            self.backbone, [draft for _, draft in drafts], self.settings.sampling_temperature, read, members
        )
        for index, draft in drafts:
            tokens, logprobs, entropy = zip(*draft.steps)
            evidence = Evidence.of_one_member(np.array(logprobs), np.array(entropy))
            yield index, self.recorder.record(prompts[index], tokens, evidence), draft.verdicts

    def _judge_written(self, judging: Judging, trees: Sequence[Tree]) -> list[Evidence]:
        """Judge on the trees that wrote the answers, if they hold every member and have room."""
        nodes = judging.add_to(trees)
        if len(trees[0].lanes) == len(self.members) and self._fits(set(trees)):
            self._read(dict.fromkeys(trees), last=True)
            return judging.evidence(self.backbone, judging.states(trees, nodes))
        parts = self._judge_afresh(judging.prompts, judging.answers)
        evidence = {index: found for part in parts for index, found in part.items()}
        return [evidence[index] for index in range(len(trees))]

    def _judge_afresh(
        self, prompts: Sequence[Prompt], answers: Sequence[Tokens]
    ) -> Iterator[dict[int, Evidence]]:
        for batch in self._batches(prompts, [len(answer) for answer in answers]):
            indices = [index for bundle in batch for index in bundle.indices]
            judging, groups = Judging([prompts[n] for n in indices], [answers[n] for n in indices]), []
            for trees in self._plant(batch):
                own = [trees[index] for index in indices]
                nodes = judging.add_to(own)
                self._read(dict.fromkeys(own))
                groups.append(judging.states(own, nodes))
            yield dict(zip(indices, judging.evidence(self.backbone, *groups)))

    def _chosen(self, candidates: list[Prediction], drafts: list[Prediction]) -> Prediction:
        record = max(candidates, key=lambda own: own.measures["log_likelihood"])
        measures = record.measures
        if self.samples > 1:  # the paper's second estimator is a spread over samples, not over members
            likelihoods = np.array([draft.likelihood for draft in drafts])
            measures = measures | {
                "likelihood": float(likelihoods.mean()),
                "disagreement": float(likelihoods.std()),
            }
        return replace(record, measures=measures, drafts=drafts, candidates=candidates)
