"""Each member's weights from the epoch with its lowest validation loss."""

import torch
from torch import Tensor


class BestEpoch:
    def __init__(self, parameters: list[Tensor], members: int) -> None:
        self.parameters = parameters  # each with members along its first axis, or one for all
        self.weights = [parameter.detach().clone() for parameter in parameters]
        self.losses = parameters[0].new_full([members], torch.inf)
        self.epochs = torch.zeros_like(self.losses, dtype=torch.long)

    @property
    def state(self) -> dict[str, Tensor]:
        """For a checkpoint to save, and to restore in place."""
        weights = {f"best.{index}": own for index, own in enumerate(self.weights)}
        return weights | {"best.losses": self.losses, "best.epochs": self.epochs}

    @torch.no_grad()
    def offer(self, epoch: int, losses: Tensor) -> None:
        if any(len(own) < len(losses) for own in self.parameters):  # a trunk holds all to one epoch
            losses = losses.mean().expand_as(losses)
        better = ~(losses > self.losses)
        self.losses[better], self.epochs[better] = losses[better], epoch
        for best, parameter in zip(self.weights, self.parameters):
            best[better[: len(best)]] = parameter[better[: len(best)]]

    @torch.no_grad()
    def restore(self) -> None:
        for best, parameter in zip(self.weights, self.parameters):
            parameter.copy_(best)
