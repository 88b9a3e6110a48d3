"""Real launchers and real deaths, all on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import yaml
from datasets import Dataset

from stillhouse import InputError, Interrupted, StillhouseError
from stillhouse.commands.ranks import _conclude
from tests import tiny
from tests.ranks import assert_same_metrics

SECONDS = 240


@pytest.fixture
def start(tmp_path):
    """Starts `python -m WORDS`. What it prints goes to `process.out` and `process.err`."""
    started = []

    def start(*words):
        out, err = (tmp_path / f"{len(started)}.{kind}" for kind in ("out", "err"))
        environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
        with out.open("w") as stdout, err.open("w") as stderr:
            command = [sys.executable, "-m", *map(str, words)]
            started.append(process := psutil.Popen(command, stdout=stdout, stderr=stderr, env=environment))
        process.out, process.err = out, err
        return process

    yield start
    for process in started:
        kill(process)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for one in [process, *process.children(recursive=True)]:
            one.kill()


def printed(process):
    """Its lines of standard output, less the banner that torch 2.10's own Gloo writes there."""
    return [line for line in process.out.read_text().splitlines() if "peer ranks" not in line]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def await_step(process, output, step):
    deadline = time.monotonic() + SECONDS
    while not any(int(path.name[5:]) >= step for path in (output / "checkpoints").glob("step-*")):
        assert process.poll() is None and time.monotonic() < deadline, process.err.read_text()
        time.sleep(0.01)


def recipe_file(recipe, tmp_path):
    (tmp_path / "recipe.yml").write_text(yaml.safe_dump(recipe | {"output": str(tmp_path / "run")}))
    return tmp_path / "recipe.yml"


def test_two_torchrun_nodes_survive_a_death_and_stop_early(recipe, tmp_path, start):
    unlike = tiny.write_rows(tmp_path / "unlike.jsonl", [{"question": "?", "answer": "ZYXWVUTSRQ" * 3}])
    recipe |= {"data.validation": unlike, "train.max_steps": 500, "train.eval_every": 2, "train.patience": 12}
    recipe |= {"train.save_every": 2, "optim.lr": 1e-3, "optim.warmup": 0}
    unbroken, file = tiny.run(recipe, tmp_path / "unbroken"), recipe_file(recipe, tmp_path)
    assert 24 < unbroken.steps < 500

    def nodes():
        meeting = ("--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
        command = ("-m", "stillhouse", "train", file, "engine.name=fsdp")
        return [start("torch.distributed.run", *meeting, f"--node-rank={node}", *command) for node in (0, 1)]

    first, second = nodes()
    await_step(first, tmp_path / "run", 4)
    kill(second)
    assert first.wait(60) != 0
    assert "Error: Lost contact with another rank" in first.err.read_text()
    assert len(tiny.metrics(tmp_path / "run")) < unbroken.steps

    first, second = nodes()
    assert [first.wait(SECONDS), second.wait(SECONDS)] == [0, 0], first.err.read_text()
    assert "Resuming from" in first.err.read_text()
    assert f"Stopped early at step {unbroken.steps}" in first.err.read_text()
    assert printed(second) == printed(first) == []
    assert not any(word in second.err.read_text().lower() for word in ("step", "train", "resuming"))
    assert_same_metrics(tmp_path / "run", tmp_path / "unbroken")


def test_the_deepspeed_launcher_with_a_scripts_flags(student, tmp_path, start):
    Dataset.from_dict({"input_ids": [list(range(n, n + 24)) for n in range(3, 19)]}).save_to_disk(tmp_path / "ids")
    config = {"gradient_clipping": 0.5, "train_batch_size": "auto", "zero_optimization": {"reduce_bucket_size": 1e3}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    flags = f"""--model_name_or_path {student} --data_path {tmp_path / "ids"} --save_name {tmp_path / "run"}
        --train_mode pretrain --learning_rate 3e-3 --weight_decay 0.1 --num_warmup_steps 2 --seed 7 --total_num_steps 4
        --gradient_accumulation_steps 2 --per_device_train_batch_size 2 --max_length 16 --gradient_checkpointing
        --log_steps 2 --save_steps 3 --ds_zero_stage 3 --ds_offload_cpu --ds_steps_per_print 2 --deepspeed
        --deepspeed_config {tmp_path / "ds.json"} --global_rank -1"""
    meeting = ("--hostfile", tmp_path / "hosts", "--no_ssh_check", "--master_addr=127.0.0.1")
    command = ("--module", "stillhouse", "train", *flags.split())
    process = start("deepspeed.launcher.runner", *meeting, f"--master_port={free_port()}", *command)

    ours = {"model.name": student, "data.train": str(tmp_path / "ids"), "data.max_length": 16, "train.seed": 7}
    ours |= {"optim.lr": 3e-3, "optim.weight_decay": 0.1, "optim.warmup": 2, "optim.clip": 0.5}
    tiny.run(ours | {"train.max_steps": 4, "train.batch_size": 8, "train.log_every": 2}, tmp_path / "one")
    assert process.wait(SECONDS) == 0, process.err.read_text()
    assert_same_metrics(tmp_path / "run", tmp_path / "one")
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["step-3", "step-4"]
    said = process.err.read_text()
    assert said.count("on 2 x cpu in fp32, under ZeRO-3 with offload") == 1
    assert [said.count(f"step={step}, skipped=0") for step in (1, 2, 3, 4)] == [0, 1, 0, 1]


def test_our_own_ranks_stop_die_and_resume(recipe, tmp_path, start):
    recipe |= {"train.max_steps": 60, "train.save_every": 2, "optim.lr": 1e-3}
    expected, file = tiny.run(recipe, tmp_path / "unbroken"), recipe_file(recipe, tmp_path)

    process = start("stillhouse", "train", file, "engine.ranks=2")
    await_step(process, tmp_path / "run", 2)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 128 + signal.SIGINT
    assert process.err.read_text().count("Stopped and saved at step") == 1
    assert printed(process) == []

    process = start("stillhouse", "train", tmp_path / "run" / "recipe.yaml")
    await_step(process, tmp_path / "run", len(tiny.metrics(tmp_path / "run")) + 2)
    ranks = process.children()
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    assert process.wait(60) == 1
    assert process.err.read_text().splitlines()[-1].startswith("Error: Rank 1 was killed by signal 9")
    assert not any(rank.is_running() for rank in ranks)

    result = tiny.run(recipe, tmp_path / "run", engine__ranks=2)
    assert (result.steps, result.model) == (expected.steps, tmp_path / "run" / "model")
    assert_same_metrics(tmp_path / "run", tmp_path / "unbroken")
    assert len(tiny.metrics(tmp_path / "run")[-1]["peak_memory_gb_by_rank"]) == 2


def test_the_cause_is_reported_and_not_the_lost_contact_that_follows():
    lost = {"error": "Lost contact", "input": False, "lost": True}
    with pytest.raises(InputError, match="no such file"):
        _conclude([1, 1], [lost, {"error": "no such file", "input": True, "lost": False}], 0)
    with pytest.raises(StillhouseError, match="Lost contact"):
        _conclude([1, None], [lost, {}], 0)
    with pytest.raises(Interrupted):
        _conclude([-15, -15], [{}, {}], signal.SIGINT)


def test_a_plain_run_does_not_import_deepspeed(recipe, tmp_path):
    script = "import sys, stillhouse; stillhouse.train(sys.argv[1]); assert 'deepspeed' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, recipe_file(recipe, tmp_path)], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr
