"""The floating-point operations that a job needs, counting matmuls with frozen weights only."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.speed.peft_loop import encoder_of
from lora_ens import LoraEnsemble, Prediction
from lora_ens.data import Example
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Prompt
from lora_ens.settings import TrainSettings


def _forward(ensemble: LoraEnsemble, sequences: Iterable[tuple[object, Tokens, Tokens]]) -> float:
    """Of prompts with their answers. Under one key, a common start counts once."""
    nodes: dict[object, int] = {}
    wanted = set()
    for node, prompt, answer in sequences:
        for place, token in enumerate(prompt + answer[:-1], 1):
            node = nodes.setdefault((node, token), len(nodes))
            if answer and place >= len(prompt):
                wanted.add(node)
    backbone = ensemble.backbone
    last_mlp = f".{backbone.depth - 1}.mlp."
    sizes = [
        len(wanted if last_mlp in n else nodes) * own.weight.shape.numel()
        for n, own in backbone.layers.items()
    ]
    return 2.0 * (sum(sizes) + len(wanted) * backbone.head.weight.numel())


def _contexts(ensemble: LoraEnsemble, prompts: Sequence[Prompt]) -> float:
    return _forward(ensemble, ((own.frozen, own.frozen, ()) for own in prompts))


def of_training(ensemble: LoraEnsemble, folder: Path, examples: Sequence[Example]) -> float:
    """One epoch. The backward pass repeats each matmul of the adapted tokens."""
    encoder = encoder_of(folder)
    prompts, answers = encoder.prompts(examples), encoder.answers([own.answers[0] for own in examples])
    keys = [str(n if own.frozen else n // TrainSettings.batch_size) for n, own in enumerate(prompts)]
    each = _forward(ensemble, zip(keys, (own.adapted for own in prompts), answers))
    return _contexts(ensemble, prompts) + 2 * len(ensemble.members) * each


def of_answering(
    ensemble: LoraEnsemble, folder: Path, examples: Sequence[Example], results: Sequence[Prediction]
) -> float:
    """Each member takes each distinct start of a prompt, its own answer and the chosen one, once."""
    prompts = encoder_of(folder).prompts(examples)
    sequences = (
        ((member, prompt.frozen), prompt.adapted, tuple(answer.token_ids))
        for prompt, p in zip(prompts, results)
        for member, draft in enumerate(p.drafts)
        for answer in (draft, p)
    )
    return _contexts(ensemble, prompts) + _forward(ensemble, sequences)
