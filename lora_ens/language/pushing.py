"""An ensemble as the Hub gets it: with a model card, and without the paths of its data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import ModelCardData

from lora_ens import sharing
from lora_ens.language import storage
from lora_ens.language.manifest import Manifest
from lora_ens.language.member import Member
from lora_ens.tables.hub import PREFIX

PATHS = ("data", "trivia")  # among the keys of a manifest's source


def push(
    manifest: Manifest,
    shown: Manifest,
    members: Sequence[Member],
    repo: str,
    private: bool,
    token: str | None,
) -> str:
    """The card describes `shown`: the manifest without any calibration that has lapsed."""
    given = (manifest.source or {}).items()
    source = {name: value for name, value in given if name not in PATHS or str(value).startswith(PREFIX)}
    with TemporaryDirectory() as folder:
        storage.save(Path(folder), replace(manifest, source=source or None), members)
        Path(folder, "README.md").write_text(_card(shown, repo), encoding="utf-8")
        return sharing.upload(Path(folder), repo, private, token)


def _card(manifest: Manifest, repo: str) -> str:
    """It quotes no example, label or local path."""
    public = not Path(manifest.backbone).is_absolute()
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
    listed = "\n".join(f"- {fact.rstrip('.')}." for fact in facts)
    return f"""---
{data.to_yaml()}
---

# An ensemble of {len(manifest.members)} LoRA adapters

Made with lora-ens for {f"`{manifest.backbone}`" if public else "a local backbone"}.
Each member's folder is an ordinary PEFT adapter.

```python
from lora_ens import LoraEnsemble

[p] = LoraEnsemble.from_pretrained({repo!r}).predict(["Your prompt"])
print(p.answer, p.confidence)
```

{listed}
"""
