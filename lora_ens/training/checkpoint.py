"""A training run's state in one file, so that the same call can go on where it stopped."""

import time
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file
from torch import Tensor

from lora_ens.data import replacing
from lora_ens.engine import distributed
from lora_ens.errors import LoraEnsError, first_line

SECONDS_BETWEEN_SAVES = 60
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Checkpoint:
    """`run` identifies the examples, settings and starting weights; another run's file is refused."""

    def __init__(
        self, path: Path, run: str, optimizer: torch.optim.Optimizer, others: dict[str, Tensor]
    ) -> None:
        self.path, self.run, self.optimizer, self.others = path, run, optimizer, others
        self.parameters: list[Tensor] = optimizer.param_groups[0]["params"]
        self._saved_at = time.monotonic()

    @torch.no_grad()
    def restore(self) -> int:
        """Load the saved state, if there is one. Return the number of steps that it had taken."""
        run = distributed.on_main(lambda: run_of(self.path) if self.path.exists() else None)
        if run is None:
            return 0
        if run != self.run:
            raise LoraEnsError(
                f"{self.path} is from a run with other examples or settings. "
                "Repeat that run to finish it, or delete the file to start afresh."
            )
        # Other machines need not see the file.
        saved = load(distributed.exchange(self.path.read_bytes() if distributed.is_main() else b"")[0])
        for index, parameter in enumerate(self.parameters):
            parameter.copy_(saved[f"{index}.weight"])
            moments = {name: saved[f"{index}.{name}"].to(parameter.device, copy=True) for name in _MOMENTS}
            self.optimizer.state[parameter] = moments
        for name, tensor in self.others.items():
            tensor.copy_(saved[name])
        return int(saved["steps"])

    def save(self, steps: int, *, last: bool) -> None:
        """Save if it is time to."""
        if not distributed.is_main() or not (
            last or time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES
        ):
            return
        tensors = {"steps": torch.tensor(steps), **self.others}
        for index, parameter in enumerate(self.parameters):
            state = {"weight": parameter.detach(), **self.optimizer.state[parameter]}
            tensors |= {f"{index}.{name}": tensor for name, tensor in state.items()}
        with replacing(self.path) as partial:
            save_file(tensors, partial, metadata={"run": self.run})
        self._saved_at = time.monotonic()


def run_of(path: Path) -> str:
    try:
        with safe_open(path, "pt") as saved:
            return (saved.metadata() or {}).get("run", "")
    except (OSError, SafetensorError) as error:
        raise LoraEnsError(f"{path} is damaged ({first_line(error)}). Delete it to start afresh.") from error
