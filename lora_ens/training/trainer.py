"""Members trained together: each exactly as if it were alone, unless they share blocks."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from accelerate import Accelerator
from lora_ens.data import digest, grouped, seed_for
from lora_ens.data.progress import progress
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Prompt
from lora_ens.engine import distributed
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.batching import Bundle, bundles, pack
from lora_ens.engine.forward import PrefixCache, forward
from lora_ens.engine.head import TokenLosses
from lora_ens.engine.member import Member
from lora_ens.engine.stack import Stack
from lora_ens.engine.tree import Tree, trunks_of
from lora_ens.errors import LoraEnsError
from lora_ens.settings import TrainSettings
from lora_ens.training.best_epoch import BestEpoch
from lora_ens.training.checkpoint import Checkpoint
from lora_ens.training.optimising import clip_each, gradient_norms, learning_rate
from lora_ens.training.schedule import Schedule, Step

logger = logging.getLogger(__name__)


Share = tuple[int, list[Bundle]]  # a member, and the part of its batch that one pass takes


class Trainer:
    def __init__(
        self,
        backbone: Backbone,
        members: Sequence[Member],
        prompts: Sequence[Prompt],
        answers: Sequence[Tokens],
        settings: TrainSettings,
        accelerator: Accelerator | None = None,
        validation: int = 0,
        shared: int = 0,
    ) -> None:
        """The last so many examples are for `validation`."""
        self.validation = range(len(prompts) - validation, len(prompts))
        self.backbone, self.prompts, self.answers, self.settings = backbone, prompts, answers, settings
        self.accelerator = accelerator or distributed.accelerator()
        self.limit = settings.pass_tokens or backbone.attention.training_tokens
        self.stack = Stack(backbone, members, shared)
        self.parameters = [parameter.requires_grad_() for parameter in self.stack.parameters()]
        self.contexts = PrefixCache(backbone)
        start = [(member.name, member.checksum) for member in members]
        shaping = asdict(settings) | {"gradient_checkpointing": None, "max_minutes": None}
        examples = [hash(pair) for pair in zip(prompts, answers)]  # of numbers, so alike in every process
        weights = backbone.fingerprint.partition("-")[0]
        self.identity = digest(weights, backbone.precision, start, examples, shaping)

    @torch.enable_grad()
    def run(
        self, schedule: Schedule, checkpoint_path: Path | None, seconds: float | None = None
    ) -> list[Member]:
        """With `seconds`, the learning rate follows the clock wherever that is ahead of the steps."""
        settings, members, total = self.settings, self.stack.members, len(schedule)
        # AdamW works element by element, so one optimiser over the stack is one for each member.
        adamw = torch.optim.AdamW(self.parameters, weight_decay=settings.weight_decay, fused=True)
        optimizer = self.accelerator.prepare(adamw)
        choosing = self.validation and settings.keep_best_epoch and settings.epochs > 1
        best = BestEpoch(self.parameters, len(members)) if choosing else None
        checkpoint = checkpoint_path and Checkpoint(
            checkpoint_path, self.identity, adamw, best.state if best else {}
        )
        done, began = checkpoint.restore() if checkpoint else 0, time.monotonic()
        steps = enumerate(schedule.steps([member.name for member in members]))
        in_epoch: list[float] = []
        with progress("Training step", total, done) as advance:
            for number, step in islice(steps, done, None):
                losses = self.backward(step, number)
                clock = losses.new_tensor(
                    (time.monotonic() - began) / (seconds or math.inf) * distributed.is_main()
                )
                distributed.add_up([losses, clock, *self._gradients()])
                self.accelerator.unscale_gradients(optimizer)
                self._clip_each(number, losses)
                paced = max(number, min(total - 1, done + int(clock.item() * (total - done))))
                adamw.param_groups[0]["lr"] = rate = learning_rate(paced, total, settings)
                optimizer.step()
                adamw.zero_grad(set_to_none=False)
                in_epoch.append(losses.mean().item())
                if step.ends_epoch or paced + 1 == total:
                    self._end_epoch(step.epoch, number + 1, fmean(in_epoch), best)
                    in_epoch.clear()
                if checkpoint:
                    checkpoint.save(total if paced + 1 == total else number + 1, last=paced + 1 == total)
                by_member = {f"loss/{member.name}": loss for member, loss in zip(members, losses.tolist())}
                self.accelerator.log(
                    {"loss": losses.mean().item(), "learning_rate": rate, **by_member}, number + 1
                )
                advance(1, f"(loss {losses.mean():.3f})")
                if number < paced == total - 1:
                    logger.warning("max_minutes ended training at step %d of %d.", number + 1, total)
                    break
        if best:
            best.restore()
            logger.info("Keeping each member's best epoch: %s.", ", ".join(map(str, best.epochs.tolist())))
        return self.stack.unstack()

    def _end_epoch(self, epoch: int, steps: int, loss: float, best: BestEpoch | None) -> None:
        if not self.validation:
            logger.info("Epoch %d: loss %.3f.", epoch, loss)
            return
        losses = self.validation_losses()
        logger.info("Epoch %d: loss %.3f, validation loss %.3f.", epoch, loss, losses.mean())
        self.accelerator.log({"validation_loss": losses.mean().item()}, steps)
        if best:
            best.offer(epoch, losses)

    @torch.no_grad()
    def validation_losses(self) -> Tensor:
        """Each member's mean loss per answer token."""
        losses = torch.zeros(len(self.stack.members), device=self.backbone.device)
        by_context = grouped(self.validation, lambda index: self.prompts[index].frozen)
        for groups in pack(by_context, lambda own: len(self.prompts[own[0]].frozen), self.limit):
            batch = [index for own in groups for index in own]
            self.contexts.hold(self.prompts[index].frozen for index in batch)
            losses += sum(self._summed_losses(own, None) for own in self._passes([batch] * len(losses)))
        distributed.add_up([losses])
        return losses / sum(len(self.answers[index]) for index in self.validation)

    def backward(self, step: Step, number: int) -> Tensor:
        """Add to each member's gradient that of its mean loss per answer token. Return those losses.

        Each process takes its own members' batches, so the sums are the same for any number of processes.
        """
        self.contexts.hold(step.contexts)
        counts = [sum(len(self.answers[index]) for index in batch) for batch in step.batches]
        tokens = torch.tensor(counts, device=self.backbone.device)
        losses = torch.zeros(len(counts), device=self.backbone.device)
        for together in self._passes(step.batches):
            own = self._summed_losses(together, number) / tokens
            # Sum over members: a mean would tie each gradient to the ensemble's size.
            self.accelerator.backward(own.sum())
            losses += own.detach()
        return losses

    def _passes(self, batches: list[list[int]]) -> Iterator[list[Share]]:
        process, count = distributed.place()
        own_batches = list(enumerate(batches))[process::count]
        shares = [(member, part) for member, batch in own_batches for part in self._parts(batch)]
        return pack(shares, lambda share: sum(bundle.trie_tokens for bundle in share[1]), self.limit)

    def _parts(self, batch: list[int]) -> list[list[Bundle]]:
        """Split one member's batch without regard to the others, so its dropout does not depend on them."""
        limit = self.limit
        planned = bundles([self.prompts[n] for n in batch], [len(self.answers[n]) - 1 for n in batch], limit)
        renumbered = [bundle._replace(indices=[batch[n] for n in bundle.indices]) for bundle in planned]
        return list(pack(renumbered, lambda bundle: bundle.trie_tokens, limit))

    def _summed_losses(self, shares: Sequence[Share], number: int | None) -> Tensor:
        """One forward pass -> [members]. Without a step's `number` there is no dropout."""
        by_tree: dict[tuple[Tokens, int], dict[int, Bundle]] = {}
        for member, part in shares:
            seen: Counter[Tokens] = Counter()
            for bundle in part:
                by_tree.setdefault((bundle.frozen, seen[bundle.frozen]), {})[member] = bundle
                seen[bundle.frozen] += 1
        trees, wanted = [], []
        for (frozen, _), own in sorted(by_tree.items()):
            trees.append(Tree(list(own), self.contexts[frozen], with_trunk=bool(self.stack.shared)))
            for member, trie in trees[-1].tries.items():
                for index in own[member].indices:
                    nodes = trie.add_answer(self.prompts[index].adapted, self.answers[index])
                    wanted += [(member, trie, node, token) for node, token in zip(nodes, self.answers[index])]
        dropout = {
            index: (learner.dropout, seed_for(learner.name, number, part[0].indices))
            for index, part in shares
            if (learner := self.stack.members[index]).dropout and number is not None
        }
        forward(self.backbone, self.stack, trunks_of(trees), None, self.settings.gradient_checkpointing)
        forward(self.backbone, self.stack, trees, dropout, self.settings.gradient_checkpointing)
        states = torch.stack([trie.states[node] for _, trie, node, _ in wanted])
        owners, targets = torch.tensor(
            [(member, token) for member, *_, token in wanted], device=states.device
        ).T
        losses = TokenLosses.apply(states, self.backbone.head, targets)
        return losses.new_zeros(len(self.stack.members)).index_add(0, owners, losses)

    def _gradients(self) -> list[Tensor]:
        for parameter in self.parameters:
            if parameter.grad is None:  # in a process that has no member of its own
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _clip_each(self, number: int, losses: Tensor) -> None:
        """The trunk's gradient is the members' mean, and is clipped as one more member's."""
        gradients = [own for own in self._gradients() if len(own) == len(losses)]
        norms = gradient_norms(gradients)
        if trunk := [own.div_(len(losses)) for own in self._gradients() if len(own) < len(losses)]:
            clip_each(trunk, below := gradient_norms(trunk), self.settings)
            norms = norms + 0 * below  # not finite if that is not
        # Under fp16, a gradient's overflow is the loss scaler's business: it skips the step.
        if not (losses + (0 if self.accelerator.scaler else norms)).isfinite().all():
            name = self.stack.members[self._culprit(losses + norms)].name
            raise LoraEnsError(f"Member {name!r} diverged at step {number + 1}. Lower learning_rate.")
        clip_each(gradients, norms, self.settings)

    def _culprit(self, signs: Tensor) -> int:
        """Masked matmuls can pass one member's NaN to others. It has the largest weights."""
        sizes = torch.stack([own.detach().abs().amax(dim=(1, 2)).expand_as(signs) for own in self.parameters])
        return int(sizes.nan_to_num(torch.inf).amax(dim=0).where(~signs.isfinite(), -1).argmax())
