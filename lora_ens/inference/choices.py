"""Answering from fixed choices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import softmax

from lora_ens.confidence import Array
from lora_ens.confidence.measures import Evidence
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Prompt
from lora_ens.inference.choice_trie import Search, fork_of
from lora_ens.inference.prediction import Prediction
from lora_ens.inference.recording import Recorder
from lora_ens.inference.runner import Runner
from lora_ens.inference.scoring import Scoring, score_answers

# A pruned search takes several passes. Where the choices have up to so many tokens, one pass takes them all.
PRUNED_ABOVE = 16
EXPECTED_TOKENS = 24  # that a search reads


@dataclass
class Choosing:
    recorder: Recorder
    choices: Sequence[str]
    trained: bool  # members learned just these, so each is judged as under constrained decoding
    prune: bool

    def __post_init__(self) -> None:
        self.answers = self.recorder.encoder.answers(self.choices)
        self.root = fork_of(self.answers, list(range(len(self.answers))))

    def run(self, runner: Runner, prompts: Sequence[Prompt]) -> Iterator[dict[int, Prediction]]:
        pruned = self.prune and self.trained and sum(len(own) - 1 for own in self.answers) > PRUNED_ABOVE
        for searches in (self._pruned if pruned else self._exhaustive)(runner, prompts):
            if searches:
                yield {n: self._prediction(prompts[n], search) for n, search in searches.items()}

    def _exhaustive(self, runner: Runner, prompts: Sequence[Prompt]) -> Iterator[dict[int, Search]]:
        """The choices share the prompt's nodes, so it has one prefill."""
        answers, count = self.answers, len(self.answers)
        waiting: dict[int, list[tuple[Tokens, Evidence]]] = {}
        for evidence in score_answers(runner, [p for p in prompts for _ in answers], answers * len(prompts)):
            for index, found in evidence.items():
                waiting.setdefault(index // count, []).append((answers[index % count], found))
            done = {n: self._search(runner) for n, own in waiting.items() if len(own) == count}
            for index, search in done.items():
                for answer, found in waiting.pop(index):
                    search.add(answer, found)
            yield done

    def _pruned(self, runner: Runner, prompts: Sequence[Prompt]) -> Iterator[dict[int, Search]]:
        for batch in runner.batches(prompts, [EXPECTED_TOKENS] * len(prompts)):
            trees = next(runner.trees(batch))
            searches, kept = {index: self._search(runner) for index in trees}, True
            while asked := [(n, path) for n, search in searches.items() for path in search.wanted()]:
                known = [searches[n].known(path) for n, path in asked]
                scoring = Scoring([prompts[n] for n, _ in asked], [path for _, path in asked], known)
                found = scoring.on_trees(runner, [trees[n] for n, _ in asked]) if kept else None
                kept = found is not None
                for (index, path), evidence in zip(asked, found or scoring.afresh(runner)):
                    searches[index].add(path, evidence)
            yield searches

    def _search(self, runner: Runner) -> Search:
        return Search(self.answers, self.root, len(runner.members))

    def _prediction(self, prompt: Prompt, search: Search) -> Prediction:
        if self.trained:
            logprobs = search.logprobs()
        else:
            logprobs = np.array([search.evidence(n).answer_logprobs for n in range(len(self.answers))])
        return _best(
            self.choices, self.answers, logprobs, search.evidence, partial(self.recorder.record, prompt)
        )


def _best(
    choices: Sequence[str],
    answers: Sequence[Tokens],
    logprobs: Array,
    scored: Callable[[int], Evidence],
    record: Callable[[Tokens, Evidence], Prediction],
) -> Prediction:
    """Each member's probabilities are normalised over the choices, then averaged. The likeliest wins."""
    by_member = softmax(logprobs, axis=0).T
    picks, mean = by_member.argmax(axis=1), by_member.mean(axis=0)

    def picked(choice: int, evidence: Evidence, shares: np.ndarray) -> Prediction:
        return replace(
            record(answers[choice], evidence),
            answer=choices[choice],
            choices=dict(zip(choices, shares.tolist())),
        )

    drafts = [picked(pick, scored(pick).of_member(n), by_member[n]) for n, pick in enumerate(picks)]
    best = int(mean.argmax())
    chosen = picked(best, replace(scored(best), votes=float(np.mean(picks == best))), mean)
    return replace(chosen, drafts=drafts)
