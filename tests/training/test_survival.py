"""Several processes, kills, full disks and rival runs."""

import errno
import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
from tiny import QUESTIONS, cpu_only, labelled, random_ensemble, same_bits, snapshot, weights

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.cli import main
from lora_ens.data.files import locked
from lora_ens.engine.member import Member
from lora_ens.ensemble import storage
from lora_ens.evaluation.rows import Evaluation
from lora_ens.training import checkpoint
from lora_ens.training.trainer import Trainer

ROOT = Path(__file__).parents[2]
BOTH = """
import json, sys
from lora_ens.evaluation.rows import Evaluation
from lora_ens.cli import main
for line in json.loads(sys.argv[1]):
    main(line)
"""


@pytest.fixture(scope="module")
def fork():
    """Processes that start at once, with everything imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "lora_ens.ensemble.resuming",
            "lora_ens.cli.train",
            "transformers.models.llama.modeling_llama",
            "tiny",
        ]
    )
    return context


def interrupted_fit(train, monkeypatch):
    backward = Trainer.backward
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="interrupted"):
        patch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(Trainer, "backward", lambda *a: backward(*a) if a[2] < 2 else sys.exit("interrupted"))
        train()


def launches(nodes, port):
    """Of two processes in all."""
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--main_process_port",
        port,
        "--config_file",
    ]
    if nodes == 1:
        return [[*command, ROOT / "recipes/accelerate/cpu.yaml"]]
    here = ["--main_process_ip", "127.0.0.1", "--num_processes", "2", "--mixed_precision", "no"]
    return [[*command, ROOT / "recipes/accelerate/nodes.yaml", *here, "--machine_rank", n] for n in "01"]


@cpu_only("two processes cannot share a GPU")
@pytest.mark.parametrize("nodes", [1, 2])
def test_two_processes_equal_one(llama, nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(QUESTIONS).to_csv("qa.csv")
    pd.DataFrame(labelled(0, 5)).to_csv("new.csv")

    def lines(name):
        shape = ["--backbone", llama.name, "--members", "3", "--dropout", "0.1", "--batch_size", "3"]
        return [
            ["train", "qa.csv", "--out", name, *shape],
            [
                "predict",
                "one",
                "qa.csv",
                "--out",
                f"{name}.jsonl",
                "--temperature",
                "1",
                "--max_new_tokens",
                "4",
            ],
            ["eval", "one", "new.csv", "--out", f"{name}-report", "--max_new_tokens", "4"],
        ]

    for line in lines("one"):
        main(line)
    # The two processes take over a run that one began.
    interrupted_fit(lambda: main(lines("two")[0]), monkeypatch)
    Path("both.py").write_text(BOTH)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def launch(command):
        arguments = [*command, "both.py", json.dumps(lines("two"))]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with ThreadPoolExecutor(nodes) as machines:
        assert "".join(machines.map(launch, launches(nodes, port))).count("Wrote 7 rows") == 1
    one, two = (LoraEnsemble.from_pretrained(name, backbone=llama) for name in ("one", "two"))
    for name in one.members:
        torch.testing.assert_close(weights(two, name), weights(one, name), atol=1e-4, rtol=0)
    rows = [Evaluation.read(Path(f"{name}-report")).rows for name in ("one", "two")]
    assert [(r.prompt, r.chosen.answer) for r in rows[0]] == [(r.prompt, r.chosen.answer) for r in rows[1]]
    pd.testing.assert_frame_equal(
        *(pd.read_json(f"{name}.jsonl", lines=True) for name in ("one", "two")), rtol=1e-3
    )


@same_bits()
def train_slowly(line, begun):
    """Every step is saved, and saving is drawn out, so that kills land in all its stages."""
    checkpoint.SECONDS_BETWEEN_SAVES = 0
    torch.set_num_threads(1)
    fsync, restore = os.fsync, checkpoint.Checkpoint.restore
    os.fsync = lambda file: (time.sleep(0.01), fsync(file))
    checkpoint.Checkpoint.restore = lambda self: (begun.set(), restore(self))[1]
    main(line)


@same_bits()
def test_twenty_kills_lose_nothing_and_resume_to_the_same_weights(fork, llama, tmp_path):
    pd.DataFrame(QUESTIONS).to_csv(tmp_path / "qa.csv")
    old, chance = random_ensemble(llama, 3, seed=2), random.Random(0)

    def line(out):
        shape = [
            "--backbone",
            llama.name,
            "--members",
            "3",
            "--dropout",
            "0.1",
            "--epochs",
            "4",
            "--overwrite",
        ]
        return ["train", str(tmp_path / "qa.csv"), "--out", str(out), *shape]

    def start(out):
        old.save_pretrained(out)
        begun = fork.Event()
        (process := fork.Process(target=train_slowly, args=(line(out), begun))).start()
        assert begun.wait(120)
        return process, time.monotonic()

    def checksum(out):
        return LoraEnsemble.from_pretrained(out, backbone=llama)._roster.checksum

    process, began = start(tmp_path / "unbroken")
    process.join()
    seconds, new, kills = time.monotonic() - began, checksum(tmp_path / "unbroken"), 0
    for out in (tmp_path / str(number) for number in range(60)):
        process, _ = start(out)
        process.join(chance.uniform(0, seconds))
        process.kill()
        process.join()
        assert checksum(out) in (old._roster.checksum, new)
        main(line(out))
        assert checksum(out) == new and sorted(p.name for p in out.iterdir()) == [
            "ensemble.json",
            "seed-0",
            "seed-1",
            "seed-2",
        ]
        if (kills := kills + (process.exitcode == -9)) == 20:
            break
    assert kills == 20


def hold(folder, held, release):
    with locked(folder):
        held.set()
        release.wait(120)


def test_two_runs_cannot_write_one_folder(fork, gpt2, tmp_path):
    held, release = fork.Event(), fork.Event()
    (rival := fork.Process(target=hold, args=(tmp_path, held, release))).start()
    assert held.wait(120)
    with pytest.raises(LoraEnsError, match="Another run is writing"):
        random_ensemble(gpt2).save_pretrained(tmp_path)
    rival.kill()
    rival.join()
    random_ensemble(gpt2).save_pretrained(tmp_path)
    assert storage.has_manifest(tmp_path)


def test_a_full_disk_leaves_the_earlier_ensemble_whole(gpt2, tmp_path, monkeypatch):
    random_ensemble(gpt2).save_pretrained(tmp_path)
    before, write = snapshot(tmp_path), Member.write

    def fill_up(member, folder):
        write(member, folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Member, "write", fill_up)
    with pytest.raises(LoraEnsError, match="No space left"):
        random_ensemble(gpt2, seed=1).save_pretrained(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_loss_that_is_not_finite_names_its_member(gpt2):
    ensemble = random_ensemble(gpt2)
    for a, b in ensemble._roster.members[1].weights.values():
        a *= 1e30
        b *= 1e30
    with pytest.raises(LoraEnsError, match="'seed-1' diverged at step 1"):
        ensemble.fit(QUESTIONS)
