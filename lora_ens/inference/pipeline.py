"""One call of `predict` or `score`, from examples to their predictions in order."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lora_ens.data import Example, Same
from lora_ens.data.progress import progress
from lora_ens.data.structure import Structure, as_schema
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Encoder, Prompt
from lora_ens.engine import distributed
from lora_ens.inference.adaptive import Batches, Work, adaptively
from lora_ens.inference.choices import Choosing
from lora_ens.inference.embedding import Detector
from lora_ens.inference.extractive.reading import Extraction
from lora_ens.inference.extractive.reranking import Reranker
from lora_ens.inference.free_text import with_free_text_measures
from lora_ens.inference.generation import Generation
from lora_ens.inference.prediction import DISTANCE, Prediction
from lora_ens.inference.recording import Recorder
from lora_ens.inference.runner import Runner
from lora_ens.inference.scoring import score_answers
from lora_ens.inference.structured.fields import fields_of
from lora_ens.inference.voting import rank
from lora_ens.settings import AnswerSettings


class Pipeline:
    """It refuses an example that is too long when it is made, numbering them from `first`."""

    def __init__(
        self,
        runner: Runner,
        encoder: Encoder,
        settings: AnswerSettings,
        examples: Sequence[Example],
        first: int,
        detector: Detector | None = None,
    ) -> None:
        self.runner, self.encoder, self.settings, self.first = runner, encoder, settings, first
        self.examples, self.detector = examples, detector
        self.recorder = Recorder(encoder, examples, first)
        self.prompts = self.recorder.prompts
        if settings.choices:
            self.answers(
                [max(settings.choices, key=lambda own: len(*encoder.answers([own])))] * len(examples)
            )

    def answers(self, texts: Sequence[str]) -> list[Tokens]:
        """One for each prompt, if there is room for it."""
        answers = self.encoder.answers(texts)
        self.encoder.require_room(self.prompts, answers, self.first)
        return answers

    def generate(
        self,
        same: Same,
        reranker: Reranker | None,
        extraction: Extraction | None,
        structure: Structure | None,
    ) -> list[Prediction]:
        ranking = partial(rank, same=same, reranker=reranker)
        if self.settings.schema is not None:
            structure = Structure(as_schema(self.settings.schema))

        more = reranker.runners_up if reranker and extraction else 0

        def work(runner: Runner, prompts: Sequence[Prompt]) -> Batches:
            writing = Generation(runner, self.recorder, self.settings, ranking, extraction, structure, more)
            return writing.run(prompts)

        def measured(p: Prediction) -> Prediction:
            if structure:
                return replace(p, fields=fields_of(p, structure, self.encoder))
            return p if extraction else with_free_text_measures(p, same, self.encoder)

        return self._answer(work, measured)

    def choose(self, choices: Sequence[str], trained: bool) -> list[Prediction]:
        return self._answer(Choosing(self.recorder, choices, trained, bool(self.settings.prune)).run)

    def _answer(
        self, work: Work, finish: Callable[[Prediction], Prediction] = lambda p: p
    ) -> list[Prediction]:
        run = partial(adaptively, work) if self.settings.adaptive else work

        def finished(_: list[int], prompts: list[Prompt]) -> Batches:
            return ({n: finish(p) for n, p in batch.items()} for batch in run(self.runner, prompts))

        return self._gather("Answering", finished)

    def score(self, answers: Sequence[Tokens]) -> list[Prediction]:
        def work(indices: list[int], prompts: list[Prompt]) -> Batches:
            own = [answers[index] for index in indices]
            for batch in score_answers(self.runner, prompts, own):
                yield {n: self.recorder.record(prompts[n], own[n], found) for n, found in batch.items()}

        return self._gather("Scoring", work)

    def _gather(self, label: str, work: Callable[..., Batches]) -> list[Prediction]:
        """Each process takes a run of the sorted prompts, to keep contexts together. All get all results."""
        prompts, (process, count) = self.prompts, distributed.place()
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        own = np.array_split(np.array(order, int), count)[process].tolist()
        done: dict[int, Prediction] = {}
        with progress(label, len(own)) as advance:
            for batch in work(own, [prompts[index] for index in own]):
                done |= {own[place]: prediction for place, prediction in batch.items()}
                advance(len(batch))
        if self.detector:
            examples = [self.examples[index] for index in own]
            for index, distance in zip(
                own, self.detector.distances(self.runner.backbone, self.encoder, examples)
            ):
                for answer in (done[index], *done[index].drafts):
                    answer.measures[DISTANCE] = float(distance)
        if count > 1:
            shares = distributed.exchange(json.dumps([(n, p.as_dict()) for n, p in done.items()]).encode())
            done = {n: Prediction.from_dict(record) for share in shares for n, record in json.loads(share)}
        done |= {index: replace(done[index], excerpt=span) for index, span in self.encoder.excerpts.items()}
        return [done[index] for index in range(len(prompts))]
