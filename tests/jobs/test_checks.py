"""What `submit` refuses, and what `--dry-run` prints. No client is on the PATH."""

import os
import re
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import yaml
from hypothesis import strategies as st

import tiny
from clusters.site import PROGRAMS
from easylaunch.jobs.snapshot import local_paths
from easylaunch.jobs.sweeps import combinations
from easylaunch.jobs.target import verdict
from easylaunch.schema.submit import Slurm
from submitted import ODD, TOKEN

BUCKET = ["--run-dir", f"gs://bucket/{ODD}", "--data.path", "gs://bucket/text.txt"]
TARGETS = {
    "local": ["--run-dir", ODD, "--submit.processes_per_node", 2],
    "ssh": ["--run-dir", ODD, "--submit.type", "ssh", "--submit.hosts", "a", "me@b", "--submit.install"],
    "slurm": ["--run-dir", ODD, "--config", "slurm-h100", "--submit.nodes", 2],
    "tpu_vm": [*BUCKET, "--config", "tpu-v6e-spot"],
    "kubernetes": [*BUCKET, "--config", "kubernetes-gpu", "--submit.image", "train:1"],
}


@pytest.fixture
def submit(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("EASYLAUNCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("PATH", "")
    return lambda target, *flags: cli("submit", "--skip-fit-check", "--config", tiny.TINY, *TARGETS[target], *flags)


def script_of(target, printed):
    if target == "kubernetes":
        return next(yaml.safe_load_all(printed))["data"]["0-task.sh"]
    return printed[printed.rindex("#!/bin/bash") :].partition("# At the end, and after a preemption")[0]


@pytest.mark.parametrize("target", TARGETS)
def test_a_dry_run_writes_nothing_and_shows_no_secret(submit, target):
    status, out, err = submit(target, "--dry-run", "--submit.secrets", "HF_TOKEN")
    assert status == 0 and "easylaunch task" in out and TOKEN not in out + err
    assert os.listdir() == ["text.txt"]
    assert out.startswith("#!/bin/bash\n#SBATCH") == (target == "slurm")


def test_submit_imports_no_jax():
    code = (
        "import sys; from easylaunch.cli.main import main; assert not main(sys.argv[1:]) and 'jax' not in sys.modules"
    )
    words = ["submit", "--config", tiny.TINY, "--submit.type", "slurm", "--dry-run"]
    subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_shellcheck_finds_nothing_in_a_script(submit, target):
    script = script_of(target, submit(target, "--dry-run", "--submit.setup", "true", "--submit.env", "A=b")[1])
    command = [PROGRAMS / "bin" / "shellcheck", "--severity=warning", "-"]
    checked = subprocess.run(command, input=script, text=True, capture_output=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("target", ["slurm", "kubernetes"])
@hypothesis.settings(max_examples=8)
@hypothesis.given(st.text(st.sampled_from("a '\"`$(){}\\\n\r\t#%;!*é\x85\u2028"), max_size=12))
@pytest.mark.slow
def test_a_value_reaches_the_job_as_it_was_written(submit, target, text):
    Path("env.py").write_text(f"def get_config(): return {{'submit': {{'env': {{'X': {text!a}}}}}}}")
    script = script_of(target, submit(target, "--config", "env.py", "--dry-run")[1])
    definitions = script[: script.index("easylaunch_train() {")]
    code = f'easylaunch_use() {{ :; }}\n{definitions}\neasylaunch_prepare; printf %s "$X"'
    assert subprocess.run(["/bin/bash", "-c", code], capture_output=True, check=True).stdout == text.encode()


@pytest.mark.parametrize("tasks", [1, 8])
def test_slurm_is_asked_for_whole_nodes_of_gpus_and_a_warning(submit, tasks):
    """tests/hosts/test_detection.py has the devices that each task then takes."""
    flags = ["--submit.processes_per_node", tasks, "--submit.time", "90m", "--submit.account", "my lab"]
    directives = [line[8:] for line in submit("slurm", "--dry-run", *flags)[1].splitlines() if "#SBATCH" in line]
    wanted = ["--nodes=2", "--gpus-per-node=8", "--time=01:30:00", "--signal=USR1@600", '--account="my lab"']
    assert {f"--ntasks-per-node={tasks}", *wanted, "--requeue", "--mem=0"} <= set(directives)


def test_container_fields_are_added_to_those_of_submit(submit):
    Path("rdma.toml").write_text("""
        [submit.container]
        securityContext.capabilities.add = ["IPC_LOCK"]
        resources.limits = { "rdma/ib" = "1" }
        env = [{ name = "NCCL_IB_HCA", value = "mlx5" }]
    """)
    out = submit("kubernetes", "--config", "rdma.toml", "--submit.secrets", "HF_TOKEN", "--dry-run")[1]
    (container,) = list(yaml.safe_load_all(out))[-1]["spec"]["template"]["spec"]["containers"]
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8", "cpu": "64", "memory": "512Gi", "rdma/ib": "1"}
    assert [variable["name"] for variable in container["env"]] == ["HF_TOKEN", "NCCL_IB_HCA"]

    Path("leak.toml").write_text(f'submit.container.env = [{{ name = "HF_TOKEN", value = "{TOKEN}" }}]')
    status, out, err = submit("kubernetes", "--config", "leak.toml", "--dry-run")
    assert status == 2 and "Name it in submit.secrets" in err and TOKEN not in out + err


def test_the_image_has_the_rdma_libraries_and_the_spot_layer_warns_of_soft_delete():
    root = Path(__file__).parents[2]
    installed = re.search(r"apt-get install (.*)", (root / "Dockerfile").read_text())[1].split()
    assert {"libibverbs1", "ibverbs-providers", "librdmacm1"} <= set(installed)
    assert "--clear-soft-delete" in (root / "configs/tpu-v6e-spot.toml").read_text()


@pytest.mark.parametrize(
    ("target", "flags", "said"),
    [
        ("slurm", ["--submit.time", 120, "--submit.grace", 30], "for minutes write 120m"),
        ("slurm", ["--submit.time", "10m"], "submit.grace is as long as submit.time"),
        ("slurm", ["--submit.processes_per_node", 3], "cannot split 8 GPUs"),
        ("slurm", ["--submit.directives=--time=5"], "which submit writes itself"),
        ("slurm", ["--submit.partition", "a\n#SBATCH --x"], "must be one line"),
        ("slurm", ["--data.path", "absent.txt"], "absent.txt"),
        ("slurm", ["--optimizer.learnig_rate", 1], "optimizer.lr"),
        ("slurm", ["--distributed.num_processes", 2], "submit counts"),
        ("local", ["--submit.env", f"HF_TOKEN={TOKEN}"], "name it in submit.secrets"),
        ("local", ["--submit.env", f"WANDB_KEY={TOKEN}"], "name it in submit.secrets"),
        ("slurm", ["--submit.directives=--mem=0 --export=NONE"], "which submit writes itself"),
        ("local", ["--submit.secrets", f"HF_TOKEN={TOKEN}"], "and no values"),
        ("local", ["--submit.secrets", "NOT_EXPORTED"], "NOT_EXPORTED is not set here"),
        ("local", ["--submit.env", "A B=1"], "cannot name a variable"),
        ("local", ["--submit.env", "CUDA_VISIBLE_DEVICES=0,1,2"], "cannot split 3 GPUs"),
        ("local", ["--max-parallel", 2], "is for a sweep"),
        ("local", ["--sweep", "seed"], "is not KEY=A,B"),
        ("local", ["--sweep", "seed=1,x"], "seed"),
        ("local", ["--sweep", "seed=1", "--sweep", "seed=2"], "given twice"),
        ("local", ["--sweep", "submit.processes_per_node=1,2"], "cannot be swept"),
        ("ssh", ["--submit.hosts=-oProxyCommand=x"], "starts with a dash"),
        ("tpu_vm", ["--run-dir", "here"], "which a TPU VM cannot see"),
        ("tpu_vm", ["--data.path", "text.txt"], "text.txt is on this machine"),
        ("tpu_vm", ["--submit.accelerator", "h100"], "v6e-N"),
        ("tpu_vm", ["--submit.tpu_name", "mine"], "spot is for a slice that is created"),
        ("kubernetes", ["--data.eval_path", "text.txt"], "which the pods cannot see"),
        ("kubernetes", ["--submit.image", "none"], "needs submit.image"),
        ("kubernetes", ["--submit.container", "command=sh"], "which submit writes itself"),
        ("kubernetes", ["--submit.container", "env=A"], "must be a list of tables"),
        ("kubernetes", ["--submit.container", "resources=1"], "takes requests, limits and claims"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_created(submit, target, flags, said):
    status, out, err = submit(target, *flags)
    assert status == 2 and said in err and TOKEN not in out + err
    assert set(os.listdir()) - {"cache"} == {"text.txt"}


def test_a_missing_client_is_named_and_leaves_no_run(submit, cli):
    status, _, err = submit("slurm")
    assert status == 1 and "sbatch is not on the PATH" in err and not Path(ODD).exists()
    assert cli("status")[:2] == (0, "") and cli("status", "--json")[1] == "[]\n"
    for command in ("status", "logs", "cancel"):
        status, _, err = cli(command, ODD)
        assert status == 2 and "is not a run" in err


@pytest.mark.parametrize(
    ("statuses", "ending"),
    [
        ([0, 0], "finished"),
        ([75, 75], "stopped"),
        ([0, None], "stopped"),
        ([137, 69, 134], "stopped"),
        ([2, 69], "failed"),
        ([None, 1], "failed"),
        ([130], "failed"),
    ],
)
def test_only_a_stop_or_a_loss_starts_a_job_again(statuses, ending):
    assert verdict(statuses) == ending


def test_a_sweep_has_every_combination():
    found = combinations(["--optimizer.weight-decay=0,0.1", r"data.path=a\,b.txt,c=d.txt"])
    assert [tuple(one.values()) for one in found] == [
        (decay, path) for decay in ("0", "0.1") for path in ("a,b.txt", "c=d.txt")
    ]
    assert list(found[0]) == ["optimizer.weight_decay", "data.path"]


def test_the_hosts_must_see_the_files_of_every_setting_and_get_lm_eval(whole, submit):
    Path("task.yaml").touch()
    config = tiny.config(
        objective={"rewards": ["length=2", "model=./whole@4"]},
        data={"max_completion_length": 4},
        train={"fork_from": "whole@2"},
        eval={"tasks": ["piqa", "task.yaml"], "metrics": ["length=2"], "prompts": "text.txt"},
    )
    found = {key: [Path(one).name for one in paths] for key, paths in local_paths(config).items()}
    assert found["objective.rewards"] == found["train.fork_from"] == ["whole"]
    assert (found["eval.tasks"], found["eval.prompts"]) == (["task.yaml"], ["text.txt"])
    assert re.search(r"easylaunch_install .*\beval\b", submit("ssh", "--dry-run", "--eval.tasks", "piqa")[1])


def test_gpus_that_a_directive_asks_for_are_checked_for_fit():
    assert Slurm(gpu_kind="h100", directives=("--gres=gpu:h100:4",), nodes=2).hardware == "h100:4x2"
