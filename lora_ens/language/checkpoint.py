"""A training run's state in one file, so that the same call can go on where it stopped."""

import time
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lora_ens.errors import LoraEnsError, first_line

SECONDS_BETWEEN_SAVES = 60
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Checkpoint:
    """`run` identifies the examples, settings and starting weights; another run's file is refused."""

    def __init__(self, path: Path, run: str, optimizer: torch.optim.Optimizer) -> None:
        self.path, self.run, self.optimizer = path, run, optimizer
        self.parameters: list[Tensor] = optimizer.param_groups[0]["params"]
        self._saved_at = time.monotonic()

    @torch.no_grad()
    def restore(self) -> int:
        """Load the saved state, if there is one. Return the number of steps that it had taken."""
        if not self.path.exists():
            return 0
        try:
            with safe_open(self.path, "pt") as saved:
                if (saved.metadata() or {}).get("run") != self.run:
                    raise LoraEnsError(
                        f"{self.path} is from a run with other examples or settings. "
                        "Repeat that run to finish it, or delete the file to start afresh."
                    )
                for index, parameter in enumerate(self.parameters):
                    parameter.copy_(saved.get_tensor(f"{index}.weight"))
                    self.optimizer.state[parameter] = {
                        name: saved.get_tensor(f"{index}.{name}").to(parameter.device, copy=True)
                        for name in _MOMENTS
                    }
                return int(saved.metadata()["steps"])
        except (OSError, SafetensorError) as error:
            raise LoraEnsError(
                f"{self.path} is damaged ({first_line(error)}). Delete it to start afresh."
            ) from error

    def save(self, steps: int, *, last: bool) -> None:
        """Save if it is time to."""
        if not last and time.monotonic() - self._saved_at < SECONDS_BETWEEN_SAVES:
            return
        tensors: dict[str, Tensor] = {}
        for index, parameter in enumerate(self.parameters):
            state = {"weight": parameter.detach(), **self.optimizer.state[parameter]}
            tensors |= {f"{index}.{name}": tensor for name, tensor in state.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(self.path.name + ".partial")
        save_file(tensors, partial, metadata={"run": self.run, "steps": str(steps)})
        partial.replace(self.path)
        self._saved_at = time.monotonic()
