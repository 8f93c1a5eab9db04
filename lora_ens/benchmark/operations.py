"""The floating-point operations that a job needs, counting products with frozen weights only."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from lora_ens.config import TrainSettings
from lora_ens.examples import Example
from lora_ens.language.backbone import Backbone
from lora_ens.language.ensemble import LoraEnsemble
from lora_ens.language.template import Prompt
from lora_ens.language.tree import Lane
from lora_ens.prediction import Prediction


def _forward(backbone: Backbone, tokens: int, wanted: int) -> float:
    last_mlp = f".{backbone.cache_shape[0] - 1}.mlp."
    sizes = [
        (wanted if last_mlp in n else tokens) * own.weight.shape.numel() for n, own in backbone.layers.items()
    ]
    return 2.0 * (sum(sizes) + wanted * backbone.head.vocabulary * backbone.head.weight.shape[1])


def _contexts(backbone: Backbone, prompts: Sequence[Prompt]) -> float:
    return _forward(backbone, sum(map(len, {prompt.frozen for prompt in prompts})), 0)


def _lanes(backbone: Backbone, lanes: Collection[Lane]) -> float:
    return _forward(
        backbone, sum(len(lane.tokens) for lane in lanes), sum(sum(lane.wanted) for lane in lanes)
    )


def of_training(ensemble: LoraEnsemble, examples: Sequence[Example]) -> float:
    """One epoch. The backward pass repeats each product of the adapted tokens."""
    encoder = ensemble._encoder(ensemble._roster)
    lanes: dict[int, Lane] = defaultdict(Lane)
    prompts, answers = encoder.prompts(examples), encoder.answers([own.answers[0] for own in examples])
    for index, (prompt, answer) in enumerate(zip(prompts, answers)):
        lanes[index if prompt.frozen else index // TrainSettings.batch_size].add_answer(
            prompt.adapted, answer
        )
    each = _lanes(ensemble.backbone, lanes.values())
    return _contexts(ensemble.backbone, prompts) + 2 * len(ensemble.members) * each


def of_answering(ensemble: LoraEnsemble, examples: Sequence[Example], results: Sequence[Prediction]) -> float:
    """Each member reads each distinct start of a prompt, its own answer and the chosen one, once."""
    prompts = ensemble._encoder(ensemble._roster).prompts(examples)
    lanes: dict[object, Lane] = defaultdict(Lane)
    for prompt, p in zip(prompts, results):
        for member, draft in enumerate(p.drafts):
            for answer in (draft, p):
                lanes[member, prompt.frozen].add_answer(prompt.adapted, tuple(answer.token_ids))
    return _contexts(ensemble.backbone, prompts) + _lanes(ensemble.backbone, lanes.values())
