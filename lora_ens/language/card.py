"""An ensemble's model card."""

from pathlib import Path

from huggingface_hub import ModelCardData

from lora_ens.language.manifest import Manifest

CARD = "README.md"


def card(manifest: Manifest, repo: str) -> str:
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
