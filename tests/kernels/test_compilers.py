"""The step and the kernels under the real GPU and TPU compilers, with the command's flags. Nothing is run."""

import functools
import itertools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.planning import offline, with_compilers
from easylaunch.hardware.flags import environment_for_compilers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]
LENGTHS = (2048, 4096, 8192, 16384)
VOCABULARY = 128_000
MESH = (2, 2, 1, 2)  # data, fsdp, sequence, tensor
FLASH = {"attention": "flash"}  # cuDNN compiles only on a GPU.
SCANNED = {"scan_layers": True}
WIDE = {"mesh": (1, 8, 1, 1), "hidden_size": 4096, "num_attention_heads": 32, "remat": "none", **FLASH}
"""Matrices as large as real ones, which XLA sends one by one."""
TPUS = {"v5e": "v5litepod-8", "v5p": "v5p-16", "v6e": "v6e-8"}
NAMES = {"cpu": "cpu", "h100": "h100:8", **TPUS}
V5E, V5P, V6E = (pytest.param(name, marks=pytest.mark.libtpu) for name in TPUS)


def growth(backend):
    return {str(length): ("kernel", {"length": length, "backend": backend}) for length in LENGTHS}


def variants(backend, job="kernel"):
    options = [
        {"size": 32, "window": 300, "soft_cap": 30.0},
        {"size": 80, "causal": False, "dtype": "float32"},
        {"size": 256, "causal": False, "window": 300},
        {"size": 256, "dtype": "float32"},
        {"length": 1},
    ]
    if backend == "flash":  # splash takes no such heads.
        options.append({"size": 512})
    return {f"variant {number}": (job, {**one, "backend": backend}) for number, one in enumerate(options)}


JOBS = {
    "cpu": {
        **growth("blockwise"),
        **variants("splash", "lowered_for_tpu"),
        "sinks": ("lowered_for_tpu", {"has_sinks": True, "backend": "splash"}),
        "experts": ("experts_for_tpu", {}),
        "fused splash": ("lowered_for_tpu", {"length": 8192, "block_size": 2048, "backend": "splash"}),
        "large": ("step", {"mesh": (1, 1, 1, 1), "vocab_size": VOCABULARY, "hidden_size": 64}),
    },
    "h100": {
        "step": ("step", {"mesh": MESH, "vocab_size": VOCABULARY, **FLASH, **SCANNED}),
        "large": ("step", {"mesh": (1, 1, 1, 1), "vocab_size": VOCABULARY, "hidden_size": 128, **FLASH}),
        "heads for tokens": ("step", {"mesh": (1, 4, 2, 1), **FLASH, **SCANNED}),
        "ring": ("step", {"mesh": (1, 2, 4, 1), **SCANNED}),
        "unrolled": ("step", WIDE | {"num_hidden_layers": 3}),
        "scanned": ("step", WIDE | {"num_hidden_layers": 49}),
        "fp8": ("step", {"mesh": MESH, "matmul": "fp8", "remat": "none", **FLASH, **SCANNED}),
        "fp8, lora": ("step", {"mesh": (1, 4, 2, 1), "matmul": "fp8", "remat": "none", "rank": 8, **FLASH, **SCANNED}),
        "cudnn": ("cudnn", {"mesh": MESH, "packing": False, "sliding_window": 100, **SCANNED}),
        "cudnn, packed": ("cudnn", {"mesh": MESH, **SCANNED}),
        "cudnn, heads for tokens": ("cudnn", {"mesh": (1, 4, 2, 1)}),
        "experts": ("step", {"mesh": (1, 2, 1, 2), "expert": 2, "num_experts": 8, "matmul": "fp8", **FLASH, **SCANNED}),
        **growth("flash"),
        **variants("flash"),
    },
    "v5e": {"step": ("step", {"mesh": MESH}), **growth("splash"), **variants("splash")},
    "v5p": {"step": ("step", {"mesh": (1, 8, 1, 1), "precision": "highest"})},
    "v6e": {"step": ("step", {"mesh": (1, 4, 2, 1), "precision": "high"})},
}


@functools.cache
def compiled(hardware):
    script, name = Path(__file__).with_name("compile_for.py"), NAMES[hardware]
    command = [*offline(), sys.executable, script, name, json.dumps(JOBS[hardware])]
    environment = with_compilers() | ({} if hardware == "cpu" else environment_for_compilers({}))
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def kernel_calls(hlo):
    return len(re.findall(r'custom_call_target="(__gpu\$xla\.gpu\.triton|tpu_custom_call)"', hlo))


@pytest.mark.parametrize("hardware", ["h100", V5E, V5P, V6E])
def test_the_whole_step_compiles_and_holds_the_kernel(hardware):
    step = compiled(hardware)["step"]
    assert step["attention"] == ("flash" if hardware == "h100" else "splash")
    # Forward, dq and dk with dv. A fourth would mean that selective remat runs the forward kernel again.
    assert kernel_calls(step["hlo"]) == 3
    assert step["products"] and not any("xf32" in operands for operands in step["products"])
    assert step["reused"] > 0.98


@pytest.mark.parametrize("hardware", ["h100", V5E])
def test_other_masks_head_sizes_and_number_types_compile(hardware):
    expected = variants("flash" if hardware == "h100" else "splash")
    assert [name for name in compiled(hardware) if "variant" in name] == list(expected)


@pytest.mark.parametrize("variant", variants("splash"))
def test_splash_lowers_without_libtpu(variant):
    assert compiled("cpu")[variant].count("@tpu_custom_call") == 3


def test_with_large_blocks_splash_has_one_backward_kernel():
    assert compiled("cpu")["fused splash"].count("@tpu_custom_call") == 2


@pytest.mark.parametrize("hardware", ["cpu", "h100", V5E])
def test_memory_grows_linearly_with_the_length(hardware):
    scratch = [compiled(hardware)[str(length)] for length in LENGTHS]
    # Sixteen arrays of q's size. One head's scores alone would pass that at 16,384.
    assert all(used < 16 * (4 * length * 12 * 128 * 2) for used, length in zip(scratch, LENGTHS, strict=True))
    # A TPU keeps the arrays of shorter rows in on-chip memory, which this figure leaves out.
    doublings = itertools.pairwise(scratch[2:] if hardware in TPUS else scratch)
    assert all(longer < 2.3 * shorter for shorter, longer in doublings)


@pytest.mark.parametrize("hardware", ["cpu", "h100"])
def test_the_step_never_holds_a_micro_batchs_logits(hardware):
    step, logits = compiled(hardware)["large"], 4 * 2048 * VOCABULARY
    sizes = (math.prod(map(int, shape.split(","))) for shape in re.findall(r"f\d+\[([\d,]+)\]", step["hlo"]))
    assert max(sizes) <= logits / 4 and step["scratch"] < 4 * logits


def test_no_logits_cross_devices_when_the_vocabulary_is_sharded():
    collectives = re.findall(
        r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter)(?:-start)?\(", compiled("h100")["step"]["hlo"]
    )
    shapes = {shape for result in collectives for shape in re.findall(r"\[([\d,]+)\]", result)}
    wide = {frozenset(shape.split(",")) for shape in shapes if re.search("64000|128000", shape)}
    assert wide <= {frozenset(["64000", "256"]), frozenset(["64000", "512"])}  # The head's shards, either way round.


def test_a_spread_sequence_gets_a_kernel_if_the_heads_divide_and_else_the_ring():
    traded, ring = compiled("h100")["heads for tokens"], compiled("h100")["ring"]
    assert compiled("h100")["cudnn, heads for tokens"]["attention"] == "cudnn"
    assert "all-to-all" in traded["hlo"] and kernel_calls(traded["hlo"]) == 3
    assert ring["attention"] == "ring" and "collective-permute" in ring["hlo"]


def test_cudnn_is_lowered_with_the_window_or_with_offsets():
    plain, packed = compiled("h100")["cudnn"], compiled("h100")["cudnn, packed"]
    assert plain["attention"] == "cudnn" and "__cudnn$fmhaSoftmaxBackward" in plain["text"]
    assert plain["text"].count("__cudnn$fmhaSoftmax(") == 1  # Selective remat does not run it again.
    assert re.search(r"sliding_window_length\\22: 100\b", plain["text"]) and "CAUSAL" in plain["text"]
    assert packed["attention"] == "cudnn" and "Bias" not in packed["text"]
    assert packed["text"].count("__cudnn$fmhaSoftmax(") == packed["text"].count("__cudnn$fmhaSoftmaxBackward(") == 1
    assert re.search(r"max_seg_per_batch\\22: 8\b", packed["text"])


def computations(hlo):
    """The instructions of each, in the order in which they run."""
    return [body.splitlines() for body in re.findall(r"(?ms)^(?:ENTRY )?%\S+ \([^\n]*\{\n(.*?)^\}", hlo)]


def is_long_kernel(line):
    """Attention, a matrix product (alone, or fused with the slicing of its operand), or SwiGLU on a micro-batch."""
    return bool(re.search(r" custom-call\(|%dynamic_slice_fusion\S* = |= bf16\[4,2048,10944\]\S* fusion\(", line))


def hidden_and_exposed(lines, kind):
    """How many large collectives of this kind have a long kernel within them, and how many do not."""
    started, kernels, hidden = {}, 0, []
    for line in lines:
        kernels += is_long_kernel(line)
        if start := re.match(rf"\s*%(\S+) = (.*) {kind}-start\(", line):
            sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", start[2])]
            if max(sizes) >= 4096**2:
                started[start[1]] = kernels
        elif (end := re.search(rf" {kind}-done\(%([^)]+)\)", line)) and end[1] in started:
            hidden.append(kernels > started[end[1]])
    return sum(hidden), len(hidden) - sum(hidden)


def test_a_deep_model_is_scanned_and_only_a_layers_first_gather_and_last_scatter_are_exposed():
    loops = [lines for lines in computations(compiled("h100")["scanned"]["hlo"]) if kernel_calls("".join(lines))]
    forward, backward = sorted(loops, key=lambda lines: kernel_calls("".join(lines)))
    for lines, kind in (forward, "all-gather"), (backward, "all-gather"), (backward, "reduce-scatter"):
        hidden, exposed = hidden_and_exposed(lines, kind)
        assert hidden >= 3 and exposed <= 1, kind


def test_a_shallow_model_is_unrolled_and_products_hide_most_of_its_collectives():
    hlo = compiled("h100")["unrolled"]["hlo"]
    (layers,) = (lines for lines in computations(hlo) if kernel_calls("".join(lines)))
    assert kernel_calls(hlo) == 3 * 3 and not re.search(r"\[3,4,2048,", hlo)  # No activation is stacked.
    for kind in ("all-gather", "reduce-scatter"):
        hidden, exposed = hidden_and_exposed(layers, kind)
        assert hidden >= 12 and hidden >= 2 * exposed, kind


def test_the_loss_reads_its_logits_twice():
    whole = rf"^%\S+ \(.*f32\[2048,{VOCABULARY}\].*\) ->.*\{{\n(?s:(.*?))^\}}"
    readers = re.findall(whole, compiled("h100")["large"]["hlo"], re.MULTILINE)
    assert len([body for body in readers if " gather(" not in body]) == 2  # The targets' logits are only picked out.


@pytest.mark.parametrize(("job", "products"), [("fp8", 3 * 7), ("fp8, lora", 2 * 7)])
def test_every_product_with_a_layers_matrix_is_an_fp8_call(job, products):
    """A frozen matrix has no gradient of its own. The head's three products stay in bfloat16."""
    hlo = compiled("h100")[job]["hlo"]
    assert hlo.count('custom_call_target="__cublas$lt$matmul$f8"') == products
    assert "lora" in job or len(re.findall(r'custom_call_target="__cublas\$(gemm|lt\$matmul)"', hlo)) == 3


def test_the_experts_kernel_compiles_in_fp8_with_tokens_sent_over_the_expert_axis():
    hlo = compiled("h100")["experts"]["hlo"]
    assert "grouped_product" in hlo and "grouped_gradient" in hlo and "all-to-all" in hlo
    assert re.search(r"grouped_product.*f8e4m3|f8e4m3.*grouped_product", hlo)


def test_a_tpu_gets_the_native_grouped_product_and_splash_with_sinks():
    assert compiled("cpu")["experts"].count("ragged_dot") >= 3
    assert "tpu_custom_call" in compiled("cpu")["sinks"]
