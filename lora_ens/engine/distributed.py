"""The processes that Accelerate launched. They pass each other bytes and tensors, never pickles."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from accelerate.state import AcceleratorState, is_initialized
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather, get_int_from_env, pad_across_processes, parse_flag_from_env, reduce
from torch import Tensor

from accelerate import Accelerator, PartialState
from lora_ens.errors import LoraEnsError, first_line

Device = str | torch.device | None
_threads_chosen = False


def _are_several() -> bool:
    return get_int_from_env(["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"], 1) > 1


def _has_gpu() -> bool:
    """Apple's cannot be shared out between processes."""
    refused = parse_flag_from_env("ACCELERATE_USE_CPU") or (
        _are_several() and torch.backends.mps.is_available()
    )
    return torch.accelerator.is_available() and not refused


def device_for(wish: Device) -> torch.device:
    """By default, the one that Accelerate has or would take. Its global state is not started."""
    if "ACCELERATE_MIXED_PRECISION" in os.environ and torch.get_num_threads() == 1 and not _threads_chosen:
        use_threads(None)  # `accelerate launch` allows one thread unless it is told otherwise
    if wish is None and PartialState._shared_state:
        wish = PartialState().device
    elif wish is None and _has_gpu():
        rank = get_int_from_env(["LOCAL_RANK"], 0) % torch.accelerator.device_count()
        wish = f"{torch.accelerator.current_accelerator()}:{rank}"
    try:
        return torch.empty(0, device=wish or "cpu").device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise LoraEnsError(f"Cannot use the device {wish!r}: {first_line(error)}") from error


def mixed_precision(device: torch.device) -> str | None:
    """As Accelerate has it, or would. It takes fp16 only on a GPU."""
    wish = AcceleratorState().mixed_precision if is_initialized() else os.getenv("ACCELERATE_MIXED_PRECISION")
    return wish if wish == "bf16" or (wish == "fp16" and device.type != "cpu") else None


def accelerator(**options: Any) -> Accelerator:
    # Without cpu=True, processes that have no GPU would each take themselves for the only one.
    return Accelerator(cpu=_are_several() and not _has_gpu(), device_placement=False, **options)


@contextmanager
def tracked(log_with: Any, config: dict[str, Any]) -> Iterator[Accelerator]:
    """An accelerator that logs to these trackers."""
    wishes = [] if not log_with else log_with if isinstance(log_with, list | tuple) else [log_with]
    available = ["all", *map(str, get_available_trackers())]
    if missing := [wish for wish in wishes if isinstance(wish, str) and wish not in available]:
        raise LoraEnsError(f"The tracker {missing[0]!r} is not one of Accelerate's, or is not installed.")
    made = accelerator(log_with=list(wishes) or None, project_dir="runs")
    made.init_trackers("lora-ens", {name: value for name, value in config.items() if value is not None})
    try:
        yield made
    finally:
        for tracker in made.trackers:  # end_training would also end the process group
            tracker.finish()


def use_threads(count: int | None) -> None:
    """Default: LORA_ENS_THREADS, or this process's share of the cores."""
    global _threads_chosen
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    share = int(min(psutil.cpu_count(logical=False) or 1, allowed)) // int(
        os.environ.get("LOCAL_WORLD_SIZE", "1")
    )
    torch.set_num_threads(count or int(os.environ.get("LORA_ENS_THREADS", "0")) or max(1, share))
    _threads_chosen = True


def _state() -> PartialState:
    return PartialState() if PartialState._shared_state else accelerator().state


def place() -> tuple[int, int]:
    """This process's number, and how many there are."""
    if not (PartialState._shared_state or _are_several()):
        return 0, 1
    state = _state()
    return state.process_index, state.num_processes


def is_main() -> bool:
    return place()[0] == 0


def exchange(own: bytes) -> list[bytes]:
    """Every process's bytes, in every process."""
    if (count := place()[1]) == 1:
        return [own]
    framed = torch.frombuffer(bytearray(own + b"\1"), dtype=torch.uint8).to(_state().device)
    rows = gather(pad_across_processes(framed)).view(count, -1).cpu().numpy()
    return [row.tobytes().rstrip(b"\0")[:-1] for row in rows]


def on_main(job: Callable[[], Any]) -> Any:
    """Run `job` in the main process. All get its JSON-like result, or its LoraEnsError."""
    if place()[1] == 1:
        return job()
    try:
        outcome = {"result": job() if is_main() else None}
    except LoraEnsError as error:
        outcome = {"error": str(error)}
    outcome = json.loads(exchange(json.dumps(outcome).encode())[0])
    if "error" in outcome:
        raise LoraEnsError(outcome["error"])
    return outcome["result"]


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    if place()[1] > 1:
        total = reduce(torch.cat([tensor.flatten() for tensor in tensors]), "sum")
        for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(part.view_as(tensor))
