"""What a saved ensemble costs through each interface, and at each precision."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any, get_args
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import psutil

from benchmarks import manifest_of
from benchmarks.speed.comparison import in_fresh_process
from lora_ens.data import Example, write_table
from lora_ens.errors import LoraEnsError
from lora_ens.evaluation.table import Cell, Table
from lora_ens.settings import Precision

CLIENTS, ROUNDS = 16, 3
LONG_TOKENS, PAUSE_SECONDS = 2000, 0.5
COMMAND = [sys.executable, "-m", "lora_ens"]


def _library(folder: str, examples: Sequence[Example], precision: Any = None) -> dict[str, Any]:
    from lora_ens import LoraEnsemble

    ensemble = LoraEnsemble.from_pretrained(folder, precision=precision)
    ensemble.predict(examples[:1])
    resident, began = psutil.Process().memory_info().rss, time.perf_counter()
    answers = [p.answer for p in ensemble.predict(examples)]
    seconds = time.perf_counter() - began
    golds = [example.answers[0] for example in examples]
    likelihoods = [p.likelihood for p in ensemble.score(examples, golds)] if precision else []
    return {
        "seconds": seconds,
        "resident": resident,
        "answers": answers,
        "likelihoods": np.array(likelihoods),
    }


def _command(*arguments: str) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    began = time.perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise LoraEnsError(f"lora-ens {arguments[0]} failed.")
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


@contextmanager
def serving(folder: str, *flags: str) -> Iterator[Callable[..., dict[str, Any]]]:
    """Yield a function that calls a route of `lora-ens serve`, with any keywords as the body."""
    environment = {name: value for name, value in os.environ.items() if name != "LORA_ENS_API_KEY"}
    command = [*COMMAND, "serve", folder, "--port", "0", *flags]

    def call(route: str, **body: Any) -> dict[str, Any]:
        data = json.dumps(body).encode() if body else None
        request = Request(f"{address}/{route}", data, {"content-type": "application/json"})
        with build_opener(ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = next(line for line in server.stderr or () if line.startswith("Serving")).split()[-1]
            yield call
        finally:
            server.kill()


@contextmanager
def _asking(folder: str, *flags: str) -> Iterator[Callable[..., dict[str, Any]]]:
    """Yield a function that sends one prompt, and returns its prediction."""
    with serving(folder, *flags) as call:
        yield lambda row, **settings: call("predict", prompts=[row], **settings)["predictions"][0]


def _server(folder: str, rows: Sequence[dict[str, str]]) -> tuple[float, list[str]]:
    """Each client sends one prompt, waits for its answer, and sends the next."""
    with _asking(folder) as ask, ThreadPoolExecutor(CLIENTS) as clients:
        ask(rows[0])
        began = time.perf_counter()
        answers = [reply["answer"] for reply in clients.map(ask, rows)]
        return time.perf_counter() - began, answers


def _untrained(backbone: str, folder: str) -> None:
    from lora_ens import LoraEnsemble

    LoraEnsemble(backbone).save_pretrained(folder)


def latency(folder: str, backbone: str, examples: Sequence[Example]) -> Table:
    """Short requests to an idle server, and while untrained members, which never stop, write for another."""
    rows = [{"prompt": own.prompt, "context": own.context} for own in examples]

    def seconds(row: dict[str, str]) -> float:
        time.sleep(PAUSE_SECONDS)
        return timeit(partial(ask, row), number=1)

    with TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as other:
        in_fresh_process(partial(_untrained, backbone, scratch))
        with _asking(folder, "--also", f"endless={scratch}") as ask:
            ask(rows[0])
            idle = np.array(list(map(seconds, rows)))
            long = other.submit(ask, {"prompt": "And then?"}, ensemble="endless", max_new_tokens=LONG_TOKENS)
            busy = np.array([seconds(row) for row in rows if not long.done()])
    ratios = busy / idle[: len(busy)]
    cells: list[Cell] = [
        len(busy),
        *(f"{np.median(own):.2f} s" for own in (idle, busy)),
        f"{ratios.max():.1f}x",
    ]
    title = f"Short requests beside one of {LONG_TOKENS:,} tokens"
    return Table(title, "", ["requests", "median, idle", "median, beside it", "worst ratio"], [cells])


def interfaces(folder: str, examples: Sequence[Example], limit: int) -> Table:
    """The command also gets ten times the rows, repeating the examples if they run out."""
    many = [{"prompt": e.prompt, "context": e.context} for e in islice(cycle(examples), 10 * limit)]
    library = in_fresh_process(partial(_library, folder, examples[:limit]))
    count = len(library["answers"])
    seconds, answers = _server(folder, many[:count])
    same = f"{np.mean(np.array(answers) == library['answers']):.0%} the same answers"
    rows: list[list[Cell]] = [
        ["Python", count, f"{library['seconds']:.1f} s", ""],
        [
            f"Server, {CLIENTS} clients",
            count,
            f"{seconds:.1f} s",
            f"{library['seconds'] / seconds:.0%} of Python's rate; {same}",
        ],
    ]
    with TemporaryDirectory() as scratch:
        for size in (limit, 10 * limit):
            write_table(Path(scratch, "in.jsonl"), ["prompt", "context"], many[:size].__iter__)
            seconds, peak = _command("predict", folder, f"{scratch}/in.jsonl", "--out", f"{scratch}/out.csv")
            rows.append(["lora-ens predict", size, f"{seconds:.1f} s", f"{peak:,.0f} MB at the peak"])
    ask = ["ask", folder, f"--context={examples[0].context}", "--", examples[0].prompt]
    rows += [
        ["lora-ens ask", 1, f"{_command(*ask)[0]:.1f} s", ""],
        ["lora-ens --help", 0, f"{_command('--help')[0]:.2f} s", ""],
    ]
    return Table(
        "Interfaces", "Commands include starting and loading.", ["interface", "prompts", "time", ""], rows
    )


def precisions(folder: str, examples: Sequence[Example]) -> Table:
    runs = {name: in_fresh_process(partial(_library, folder, examples, name)) for name in get_args(Precision)}
    full = runs["fp32"]
    rows: list[list[Cell]] = [
        [
            name,
            f"{own['resident'] / 1e6:,.0f} MB",
            f"{own['seconds']:.1f} s",
            f"{np.abs(own['likelihoods'] - full['likelihoods']).mean():.4f}",
            f"{np.abs(own['likelihoods'] - full['likelihoods']).max():.4f}",
            f"{np.mean(np.array(own['answers']) == full['answers']):.0%}",
        ]
        for name, own in runs.items()
    ]
    note = "Memory is the process's resident size after one prompt. Drift is in the gold answer's likelihood."
    header = ["precision", "memory", "time", "mean drift", "largest drift", "same answer"]
    return Table(f"Precisions, on {len(examples)} prompts", note, header, rows)


def trust(folder: str, examples: Sequence[Example]) -> Table:
    """Against a copy without novelty, spans, no answer or calibration, in paired rounds."""
    with TemporaryDirectory() as scratch:
        bare = shutil.copytree(folder, Path(scratch, "bare"))
        manifest = manifest_of(bare) | dict.fromkeys(["detector", "extraction", "calibration", "threshold"])
        (bare / "ensemble.json").write_text(json.dumps(manifest))
        jobs = [partial(_library, own, examples) for own in (folder, str(bare))]
        ours, plain = np.array([[in_fresh_process(job)["seconds"] for job in jobs] for _ in range(ROUNDS)]).T
    cells: list[Cell] = [
        *(f"{np.median(own):.1f} s" for own in (ours, plain)),
        f"{np.median(ours / plain) - 1:+.0%}",
    ]
    return Table(f"Trust, on {len(examples)} prompts", "", ["with", "without", "added"], [cells])
