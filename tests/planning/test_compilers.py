"""`plan --compile`, with XLA's real compilers for GPUs and TPUs. `scripts/bench plan` has many more cases."""

import json
import subprocess

import pytest

import tiny
from benchmarks.plan_cases import flags_of
from benchmarks.planning import offline, planned, with_compilers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]
SHALLOW = "--model.num_hidden_layers 8"  # Each unrolled layer takes two seconds to compile.


def check(found, below=float("inf")):
    assert sum(found["estimate"].values()) == pytest.approx(found["compiled"]["peak_bytes"], rel=0.15)
    assert found["compiled"]["involuntary_remats"] == 0 and found["peak_bytes"] < below * 2**30


@pytest.mark.parametrize(
    ("case", "below"),
    [
        ("h100:8 llama-3.1-8b 4096 8 1,8,1,1 full 1", 24.1),
        ("h100:8x8 llama-3.1-70b 8192 8 1,8,4,2 selective 1", 71),
        (f"a100-40gb:4 llama-3.2-3b 2048 16 2,2,1,1 none 2 --data.type preference --lora.rank 16 {SHALLOW}", 14),
        ("h100:8x2 qwen3-30b-a3b 4096 32 1,2,1,1,8 selective 2", 71),
        ("h100:8 qwen3.5-9b 4096 32 1,8,1,1 full 4", 34),
    ],
)
@pytest.mark.sampled(5)
def test_the_estimate_is_near_the_gpu_compilers_peak(case, below):
    check(found := planned([*flags_of(case), "--compile"]), below)
    assert found["fits"] and found["compiled"]["collectives"]["all-gather"]["count"]


@pytest.mark.libtpu
def test_the_8b_step_is_lean_on_a_tpu_and_its_compile_contacts_nobody():
    # Inside the namespace, any try to reach an address counts as a packet with no route.
    script = '"$@" && grep "^Ip:" /proc/net/snmp >&2'
    flags = [*flags_of("v5p-16 llama-3.1-8b 4096 8 1,8,1,1 full 1"), "--compile", "--json"]
    command = [*offline(), "sh", "-c", script, "sh", *tiny.COMMAND, "plan", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=with_compilers())
    assert done.returncode == 0, done.stderr
    check(json.loads(done.stdout), 19.5)
    counters = dict(zip(*(line.split() for line in done.stderr.splitlines()[-2:]), strict=True))
    assert counters["OutNoRoutes"] == counters["OutRequests"] == "0"
