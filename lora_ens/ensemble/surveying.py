"""What `fit` learns from the examples apart from the members' weights."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from lora_ens.confidence.novelty import Novelty
from lora_ens.data import NO_ANSWER, Example, sample
from lora_ens.data.seen import mark, marks
from lora_ens.data.spans import are_extracts, are_spans
from lora_ens.data.splitting import folds_of
from lora_ens.data.tokenization.template import Encoder
from lora_ens.engine.backbone import Backbone
from lora_ens.ensemble.manifest import Manifest
from lora_ens.errors import LoraEnsError
from lora_ens.inference.embedding import Detector, embed
from lora_ens.inference.extractive.reading import Extraction
from lora_ens.settings import TrainSettings

MIN_WINDOW, USUAL_WINDOW = 600, 900  # characters; the second where most contexts are too long to read whole
MIN_INPUTS, MAX_INPUTS = 20, 2000  # distinct ones, to learn what is familiar from
FOLDS = 5


def _stand_for_all(examples: Sequence[Example], manifest: Manifest) -> bool:
    """Whether they include most of what the members were trained on before.

    Where nothing else is known of that, a sample of it will do.
    """
    earlier, given = marks(manifest.seen), set(map(mark, examples))
    return 2 * len(earlier & given) >= (len(earlier) if manifest.detector else min(len(earlier), len(given)))


def extraction_for(
    examples: Sequence[Example], manifest: Manifest, settings: TrainSettings, too_long: int
) -> Extraction | None:
    """None unless answers come from contexts, and the settings make use of that.

    `too_long` counts the contexts that the backbone cannot hold.
    """
    pairs = [(own.context, own.answers[0]) for own in examples if own.answers != NO_ANSWER]
    if not pairs:
        raise LoraEnsError("Every example has an empty answer. Add some that their contexts do answer.")
    earlier, afresh = manifest.extraction, _stand_for_all(examples, manifest)
    if manifest.structure or manifest.template.chat:
        return None
    if manifest.choices or not are_extracts(pairs):
        return replace(earlier, spans=False) if earlier and not (afresh or manifest.choices) else None
    if not (settings.spans or settings.unanswerable or len(pairs) < len(examples) or earlier):
        return None
    lengths = [len(own.context) for own in examples]
    window = USUAL_WINDOW if 2 * too_long > len(examples) else max(MIN_WINDOW, int(median(lengths)))
    spans = settings.spans and are_spans(pairs) and (afresh or bool(earlier and earlier.spans))
    return Extraction(bool(earlier and earlier.no_answer), spans, window)


def detector_for(
    examples: Sequence[Example],
    given: Sequence[Example],
    manifest: Manifest,
    backbone: Backbone,
    encoder: Encoder,
) -> Detector | None:
    """Input like that of an earlier `fit` stays familiar. If nothing is known of that, nothing is claimed.

    `examples` are those `given`, with a window in place of each long context.
    """
    afresh = _stand_for_all(given, manifest)
    earlier = None if afresh else manifest.detector
    examples = list(map(manifest.template.as_read, examples))
    inputs = list({(own.context, own.prompt): own for own in examples}.values())
    repeated = 2 * len({own.prompt for own in inputs}) <= len(inputs)
    with_context = earlier.with_context if earlier else repeated
    if not with_context:
        inputs = list({own.prompt: own for own in inputs}.values())
    if len(inputs) < MIN_INPUTS or not (afresh or earlier):
        return manifest.detector
    inputs = sample(inputs, MAX_INPUTS, "familiar")
    vectors, folds = embed(backbone, encoder, inputs, with_context), folds_of(inputs, FOLDS)
    if len(set(folds.tolist())) < FOLDS:  # a few fixed documents
        folds = np.arange(len(inputs)) % FOLDS
    return Detector(
        Novelty.fit(vectors, folds, earlier.novelty if earlier else None), with_context, backbone.precision
    )
