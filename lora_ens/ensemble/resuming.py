"""Training into a folder, so that the same command can be run again after a kill at any moment."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lora_ens.data import digest, locked, replacing
from lora_ens.data.files import remove
from lora_ens.data.model_hub import ENSEMBLE, require_no_other_kind
from lora_ens.engine import distributed
from lora_ens.ensemble import storage
from lora_ens.ensemble.model import LoraEnsemble
from lora_ens.errors import LoraEnsError
from lora_ens.settings import DEFAULT_BACKBONE, AdapterSettings, NewEnsemble
from lora_ens.training.checkpoint import run_of

CHECKPOINT = "checkpoint.safetensors"
SAVING = ".request"  # while a trained ensemble is saved, a hash of what was asked for


def train_into(
    out: Path,
    plan: NewEnsemble,
    adapter: AdapterSettings,
    examples: Any,
    match: Any,
    start_from: str | None = None,
    **options: Any,
) -> LoraEnsemble:
    """Fit a new ensemble or the one in `start_from`, with a checkpoint in `out`, and save it there."""
    checkpoint, saving = out / CHECKPOINT, out / SAVING
    request = digest(*map(repr, (replace(plan, overwrite=False), adapter, options, *examples)))

    def make() -> LoraEnsemble:
        given: dict[str, Any] = {"precision": plan.precision, "match": match}
        if start_from:
            return LoraEnsemble.from_pretrained(start_from, backbone=plan.backbone, **given)
        given |= {"match": match or "exact", **asdict(adapter)}
        return LoraEnsemble(plan.backbone or DEFAULT_BACKBONE, plan.members, plan.seed, **given)

    def begin() -> bool:
        """Whether there is training left to do."""
        held.enter_context(locked(out))
        require_no_other_kind(out, ENSEMBLE)
        if not storage.has_manifest(out):
            return True
        # Killed between the save and the removal of the checkpoint.
        saved_since = checkpoint.exists() and storage.saved_at(out) >= checkpoint.stat().st_mtime_ns
        if saved_since and run_of(checkpoint) == storage.read_manifest(out).run:
            storage.folder_at(out).finish_save()
            if saving.is_file() and saving.read_text() == request:
                return False
            finish()  # it was another request's
        if not plan.overwrite:
            raise LoraEnsError(
                f"{out} already holds a finished ensemble. To replace it, pass --overwrite "
                "(to make, OVERWRITE=1); to keep it, another --out (OUT=)."
            )
        return True

    def note_request() -> None:
        with replacing(saving) as partial:
            partial.write_text(request)

    def finish() -> None:
        remove(checkpoint)
        remove(saving)

    with ExitStack() as held:
        if distributed.on_main(begin):
            ensemble = make()
            ensemble.require_room(out)
            ensemble.fit(examples, checkpoint=checkpoint, **options)
            distributed.on_main(note_request)
            ensemble.save_pretrained(out)
        else:
            ensemble = LoraEnsemble.from_pretrained(out)
        distributed.on_main(finish)
    return ensemble
