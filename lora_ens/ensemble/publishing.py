"""An ensemble as the Hub gets it: with a model card, and without any local path."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import ModelCardData

from lora_ens.data import digest, model_hub
from lora_ens.data.tables.hub import PREFIX
from lora_ens.engine.member import Member
from lora_ens.ensemble import storage
from lora_ens.ensemble.conditions import Conditions, in_force
from lora_ens.ensemble.manifest import Manifest

PATHS = ("data", "trivia")  # among the keys of a manifest's source


def push(
    manifest: Manifest,
    now: Conditions,
    members: Sequence[Member],
    repo: str,
    private: bool,
    token: str | None,
) -> str:
    shown = in_force(manifest, now)  # the card names no calibration that has lapsed
    manifest, members = _without_paths(manifest, members)
    with TemporaryDirectory() as folder:
        storage.save(Path(folder), manifest, members)
        card = _card(replace(shown, backbone=manifest.backbone), repo, bool(members[0].invocation))
        Path(folder, "README.md").write_text(card, encoding="utf-8")
        return model_hub.upload(Path(folder), repo, private, token)


def _without_paths(manifest: Manifest, members: Sequence[Member]) -> tuple[Manifest, list[Member]]:
    """A local backbone gets no name. Its fingerprint still tells whether the one that is passed is right."""
    backbone = "" if Path(manifest.backbone).is_absolute() else manifest.backbone
    named = [
        replace(own, config=own.config | {"base_model_name_or_path": backbone or None}) for own in members
    ]
    before, after = (digest([member.checksum for member in own]) for own in (members, named))
    source = {
        name: value
        for name, value in (manifest.source or {}).items()
        if str(value).startswith(PREFIX) or not (name in PATHS or Path(str(value)).is_absolute())
    }
    changes: dict[str, Any] = {
        name: replace(own, conditions=own.conditions | {"members": after})
        for name, own in {"calibration": manifest.calibration, "threshold": manifest.threshold}.items()
        if own and own.conditions["members"] == before
    }
    if (judge := manifest.judge) and judge.conditions["members"] == before:
        changes["judge"] = replace(judge, conditions=judge.conditions | {"members": after})
    checksums = {member.name: member.checksum for member in named}
    return replace(manifest, backbone=backbone, members=checksums, source=source or None, **changes), named


def _card(manifest: Manifest, repo: str, activated: bool) -> str:
    """It quotes no example, label or local path."""
    public = bool(manifest.backbone)
    tags = ["lora", "ensemble", "uncertainty"]
    data = ModelCardData(base_model=manifest.backbone if public else None, library_name="lora-ens", tags=tags)
    facts = [f"LoRA rank {manifest.adapter.rank}"] if manifest.training else ["Adapters trained elsewhere"]
    if training := manifest.training:
        facts.append(f"Trained for {training.epochs} epochs at a learning rate of {training.learning_rate}")
    if calibration := manifest.calibration:
        facts.append(
            f"`confidence` was calibrated on {calibration.examples:,} examples, and holds for their like"
        )
    else:
        facts.append("It is not calibrated, so `confidence` is None")
    if threshold := manifest.threshold:
        facts.append(threshold.promise)
    if activated:
        facts.append(
            "The members are Activated LoRA, which needs lora-ens or PEFT 0.18 or later. vLLM ignores "
            "`alora_invocation_tokens`, so it would run them as ordinary LoRA and give other answers"
        )
    given = "" if public else ", backbone='its/folder'"
    listed = "\n".join(f"- {fact.rstrip('.')}." for fact in facts)
    return f"""---
{data.to_yaml()}
---

# An ensemble of {len(manifest.members)} LoRA adapters

Made with lora-ens for {f"`{manifest.backbone}`" if public else "a local backbone"}.
Each member's folder is a PEFT adapter.

```python
from lora_ens import LoraEnsemble

[p] = LoraEnsemble.from_pretrained({repo!r}{given}).predict(["Your prompt"])
print(p.answer, p.confidence)
```

{listed}
"""
