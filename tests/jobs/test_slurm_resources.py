"""The cores and memory of a GPU job. tests/jobs/test_slurm.py has one on a real Slurm."""

import pytest

import tiny
from easylaunch import Slurm
from easylaunch.errors import SubmitError
from easylaunch.jobs import slurm
from easylaunch.jobs.slurm_resources import fit_to_cluster, sbatch_options, wanted_resources


@pytest.mark.parametrize(
    ("settings", "environment", "cores", "memory"),
    [
        ({}, {}, None, None),
        ({"gpus_per_node": 4}, {}, 32, "384G"),
        ({"gpus_per_node": 4, "processes_per_node": 4, "gpu_kind": "l4"}, {}, 8, "152G"),
        ({"directives": ("--gres=tmp:10G,gpu:a100:2",)}, {}, 16, "192G"),
        ({"directives": ("--gres gpu",)}, {}, 8, "96G"),
        ({"directives": ("--gres-flags=enforce-binding",)}, {}, None, None),
        ({"nodes": 2, "directives": ("-G 4",)}, {}, 16, "192G"),
        ({"gpus_per_node": 1, "cpus_per_task": 3}, {}, None, "96G"),
        ({"gpus_per_node": 1, "directives": ("-c4", "--mem-per-cpu=2G")}, {}, None, None),
        ({"gpus_per_node": 1, "directives": ("--exclusive --mem-bind=local",)}, {}, None, "96G"),
        ({"gpus_per_node": 1}, {"SBATCH_MEM_PER_NODE": "10G"}, 8, None),
    ],
)
def test_defaults_fill_in_only_what_the_user_has_left_out(settings, environment, cores, memory):
    options = sbatch_options(wanted_resources(Slurm(**settings), environment), Slurm(**settings))
    assert (options.get("cpus-per-task"), options.get("mem")) == (cores, memory)


NODES = """
cpu*|128|512000|(null)
big|224|2048000|gpu:h100:8(S:0-1)
small|16|204800|gpu:a100:2(S:0),gpu:a30:2(S:1)
small|2|4096|gpu:1
uncounted|64|1|gpu:4
"""


@pytest.mark.parametrize(
    ("partition", "config", "options"),
    [
        ("big", "", {"cpus-per-task": 16, "mem": "192G"}),
        ("big,small", "", {"cpus-per-task": 8, "mem": "90G"}),
        ("uncounted", "", {"cpus-per-task": 16}),
        ("big", "JobDefaults = DefMemPerGPU=64000", {"cpus-per-task": 16}),
    ],
)
def test_defaults_stay_within_the_gpus_share_of_a_node(partition, config, options):
    settings = Slurm(gpus_per_node=2, partition=partition)
    wanted = wanted_resources(settings, {})
    fitted = fit_to_cluster(wanted, settings, {}, lambda program, *_: NODES if program == "sinfo" else config)
    assert sbatch_options(fitted, settings) == options


def test_a_default_that_the_cluster_forbids_is_dropped(cli, monkeypatch):
    submitted = []

    def client(command, given=b"", environment=None):
        if b"#SBATCH --mem=" in given:
            raise SubmitError("sbatch has failed: memory options are not allowed here")
        if "--parsable" in command:
            submitted.append(given.decode())
        return b"7\n" if command[0] == "sbatch" else b""

    monkeypatch.setattr(slurm, "client", client)
    status, _, err = cli("submit", "--config", tiny.TINY, "--submit.type", "slurm", "--submit.gpus_per_node", 2)
    assert status == 0 and "with --cpus-per-task=16." in err
    assert len(submitted) == 1 and "#SBATCH --cpus-per-task=16\n" in submitted[0]
