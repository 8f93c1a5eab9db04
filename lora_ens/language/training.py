"""Members trained together, each exactly as if it were alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from lora_ens.config import TrainSettings
from lora_ens.errors import LoraEnsError
from lora_ens.language.backbone import Backbone
from lora_ens.language.batching import Bundle, bundles, pack
from lora_ens.language.checkpoint import Checkpoint
from lora_ens.language.forward import Contexts, read
from lora_ens.language.head import TokenLosses
from lora_ens.language.member import Member
from lora_ens.language.schedule import Schedule, Step
from lora_ens.language.stack import Stack
from lora_ens.language.template import Prompt
from lora_ens.language.tree import Tokens, Tree
from lora_ens.progress import progress
from lora_ens.seeds import digest, seed_for

PASS_TOKENS, ACCELERATOR_PASS_TOKENS = 1024, 4096

Share = tuple[int, list[Bundle]]  # a member, and the part of its batch that one pass takes


class Trainer:
    def __init__(
        self,
        backbone: Backbone,
        members: Sequence[Member],
        prompts: Sequence[Prompt],
        answers: Sequence[Tokens],
        settings: TrainSettings,
    ) -> None:
        self.backbone, self.prompts, self.answers, self.settings = backbone, prompts, answers, settings
        self.accelerator = Accelerator()
        if self.accelerator.num_processes > 1:
            raise LoraEnsError("Training runs in one process. Launch it with --num_processes 1.")
        self.limit = settings.pass_tokens or (ACCELERATOR_PASS_TOKENS if backbone.paged else PASS_TOKENS)
        self.stack = Stack(backbone, members)
        self.parameters = [parameter.requires_grad_() for parameter in self.stack.parameters()]
        self.contexts = Contexts(backbone)

    @torch.enable_grad()
    def run(self, schedule: Schedule, checkpoint_path: Path | None) -> list[Member]:
        settings, members, total = self.settings, self.stack.members, len(schedule)
        # AdamW works element by element, so one optimiser over the stack is one for each member.
        adamw = torch.optim.AdamW(self.parameters, weight_decay=settings.weight_decay, fused=True)
        optimizer = self.accelerator.prepare(adamw)
        checkpoint = None
        if checkpoint_path:
            start = [(member.name, member.checksum) for member in members]
            run = digest(self.backbone.fingerprint, start, self.prompts, self.answers, asdict(settings))
            checkpoint = Checkpoint(checkpoint_path, run, adamw)
        done = checkpoint.restore() if checkpoint else 0
        steps = enumerate(schedule.steps([member.name for member in members]))
        with progress("Training step", total, done) as advance:
            for number, step in islice(steps, done, None):
                losses = self.backward(step, number)
                self.accelerator.unscale_gradients(optimizer)
                self._clip_each(number)
                adamw.param_groups[0]["lr"] = learning_rate(number, total, settings)
                optimizer.step()
                adamw.zero_grad(set_to_none=False)
                if checkpoint:
                    checkpoint.save(number + 1, last=number + 1 == total)
                advance(1, f"(loss {losses.mean():.3f})")
        return self.stack.unstack()

    def backward(self, step: Step, number: int) -> Tensor:
        """Add to each member's gradient that of its mean loss per answer token. Return those losses."""
        self.contexts.hold(step.contexts)
        limit = self.limit
        shares = [(member, part) for member, batch in enumerate(step.batches) for part in self._parts(batch)]
        dropout = {
            index: (
                member.dropout,
                torch.Generator(self.backbone.device).manual_seed(seed_for(member.name, number)),
            )
            for index, member in enumerate(self.stack.members)
            if member.dropout
        }
        counts = [sum(len(self.answers[index]) for index in batch) for batch in step.batches]
        tokens = torch.tensor(counts, device=self.backbone.device)
        losses = torch.zeros(len(counts), device=self.backbone.device)
        for together in pack(shares, lambda share: sum(bundle.lane_tokens for bundle in share[1]), limit):
            own = self._summed_losses(together, dropout) / tokens
            # Sum over members: a mean would tie each gradient to the ensemble's size.
            self.accelerator.backward(own.sum())
            losses += own.detach()
        return losses

    def _parts(self, batch: list[int]) -> list[list[Bundle]]:
        """Split one member's batch without regard to the others, so its dropout does not depend on them."""
        limit = self.limit
        planned = bundles([self.prompts[n] for n in batch], [len(self.answers[n]) - 1 for n in batch], limit)
        renumbered = [bundle._replace(indices=[batch[n] for n in bundle.indices]) for bundle in planned]
        return list(pack(renumbered, lambda bundle: bundle.lane_tokens, limit))

    def _summed_losses(
        self, shares: Sequence[Share], dropout: dict[int, tuple[float, torch.Generator]]
    ) -> Tensor:
        """One forward pass -> [members]."""
        by_tree: dict[tuple[Tokens, int], dict[int, Bundle]] = {}
        for member, part in shares:
            seen: Counter[Tokens] = Counter()
            for bundle in part:
                by_tree.setdefault((bundle.frozen, seen[bundle.frozen]), {})[member] = bundle
                seen[bundle.frozen] += 1
        trees, wanted = [], []
        for (frozen, _), own in sorted(by_tree.items()):
            trees.append(Tree(list(own), self.contexts[frozen]))
            for member, lane in trees[-1].lanes.items():
                for index in own[member].indices:
                    nodes = lane.add_answer(self.prompts[index].adapted, self.answers[index])
                    wanted += [(member, lane, node, token) for node, token in zip(nodes, self.answers[index])]
        read(self.backbone, self.stack, trees, dropout)
        states = torch.stack([lane.states[node] for _, lane, node, _ in wanted])
        owners, targets = torch.tensor(
            [(member, token) for member, *_, token in wanted], device=states.device
        ).T
        losses = TokenLosses.apply(states, self.backbone.head, targets)
        return losses.new_zeros(len(self.stack.members)).index_add(0, owners, losses)

    def _clip_each(self, number: int) -> None:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norms = torch.stack([gradient.norm(dim=(1, 2)) for gradient in gradients]).norm(dim=0)
        # Under fp16, an overflow is the loss scaler's business: it skips the step.
        if self.accelerator.scaler is None and not norms.isfinite().all():
            name = self.stack.members[int(norms.isfinite().int().argmin())].name
            raise LoraEnsError(f"Member {name!r} diverged at step {number + 1}. Lower learning_rate.")
        factors = (self.settings.max_grad_norm / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factors[:, None, None])


def learning_rate(step: int, total: int, settings: TrainSettings) -> float:
    rise = round(settings.warmup * total)
    return settings.learning_rate * min((step + 1) / (rise + 1), (total - step) / max(1, total - rise))
