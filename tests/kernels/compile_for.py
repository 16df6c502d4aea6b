"""Compiles for hardware that is not here, with XLA's real compilers, and prints what it finds as JSON."""

import gc
import json
import math
import re
import sys
from unittest import mock

import jax
import numpy as np

import easylaunch
from easylaunch.build.clock import Clock
from easylaunch.build.model import build_compiler, build_model
from easylaunch.build.optimizer import build_schedule, build_updater
from easylaunch.build.step import build_step
from easylaunch.build.step_inputs import abstract_arguments, abstract_batch
from easylaunch.cli.process import GC_THRESHOLD
from easylaunch.hardware.chips import hardware_named
from easylaunch.parallel.settings import AXES
from easylaunch.planning.aot_devices import aot_devices
from easylaunch.planning.tracing import widest_row
from easylaunch.reporting.log import Log
from easylaunch_kernels import attention, grouped_matmul


def devices_of(name):
    return jax.devices() if name == "cpu" else aot_devices(hardware_named(name, {}))


def lowered_step(devices, mesh, packing=True, rank=0, expert=1, **model):
    shape = {"vocab_size": 4096, "hidden_size": 512, "num_key_value_heads": 2, "num_hidden_layers": 2, **model}
    data, train = (
        {"path": "pydoc://topics", "seq_len": 2048, "packing": packing},
        {"steps": 9, "batch_size": 32, "micro_batch_size": 4},
    )
    config = easylaunch.load_config(model=shape, data=data, train=train, lora={"rank": rank})
    context = easylaunch.Context(config, Log("none"))
    mesh = (*mesh[:2], expert, *mesh[2:])
    context.mesh = jax.sharding.Mesh(np.array(devices[: math.prod(mesh)]).reshape(mesh), AXES)
    context.total_steps, row = 9, widest_row(context)
    context.layout = layout = build_model(context)
    context.schedule = build_schedule(context)
    updater = build_updater(context)
    objective = context.config.objective.create(context)
    step = build_step(context, build_compiler(context, Clock()), objective, updater)
    batch = abstract_batch(objective, layout, row, 32)
    return step.trace(batch, *abstract_arguments(updater, objective)), context.record.choices["attention"]


def matrix_products(text):
    """The types of each one's operands. A product that gives one number for each row is a sum, and is left out."""
    found = re.findall(r"dot_general .* : \((.*)\) -> (.*)", text)
    return [operands for operands, result in found if result.count("x") >= operands.split(", ")[0].count("x")]


def step(devices, **settings):
    lowered, chosen = lowered_step(devices, **settings)
    compiled = lowered.compile()
    memory = compiled.memory_analysis()
    return {
        "attention": chosen,
        "hlo": compiled.as_text(),
        "products": matrix_products(lowered.as_text()),
        "scratch": memory.temp_size_in_bytes,
        "reused": memory.alias_size_in_bytes / memory.argument_size_in_bytes,
    }


def traced_kernel(length=1000, size=128, dtype="bfloat16", has_sinks=False, **options):
    """A forward and a backward pass."""

    def total(q, k, v, segments):
        sinks = q[0, 0, :, 0] if has_sinks else None
        return attention(q, k, v, segments=segments, sinks=sinks, **options).astype("float32").sum()

    shapes = [
        *(jax.ShapeDtypeStruct((4, length, heads, size), dtype) for heads in (12, 4, 4)),
        jax.ShapeDtypeStruct((4, length), "int32"),
    ]
    return jax.jit(jax.grad(total, (0, 1, 2))).trace(*shapes)


def kernel(devices, **options):
    """Its scratch memory."""
    with jax.set_mesh(jax.sharding.Mesh(np.array(devices[:1]), ("one",))):
        return traced_kernel(**options).lower().compile().memory_analysis().temp_size_in_bytes


def _tpu_text(trace):
    """This needs no libtpu."""
    device = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("one",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        return trace().lower(lowering_platforms=("tpu",)).as_text()


def lowered_for_tpu(devices, **options):
    return _tpu_text(lambda: traced_kernel(**options))


def experts_for_tpu(devices):
    shapes = ((1024, 256), "bfloat16"), ((8, 512, 256), "bfloat16"), ((8,), "int32")
    both_passes = jax.value_and_grad(lambda *arrays: grouped_matmul(*arrays).astype("float32").sum(), (0, 1))
    return _tpu_text(lambda: jax.jit(both_passes).trace(*(jax.ShapeDtypeStruct(*one) for one in shapes)))


def cudnn(devices, **settings):
    """Compiling needs the library and a GPU, so this only lowers, with JAX's questions to those answered for it."""
    answers = {
        "check_cudnn_version": 92900,
        "check_compute_capability": True,
        "is_cuda_compute_capability_equal": False,
    }
    with mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo", **{name: mock.Mock(return_value=x) for name, x in answers.items()}
    ):
        lowered, chosen = lowered_step(devices, **settings)
    return {"attention": chosen, "text": lowered.as_text()}


if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    devices = devices_of(sys.argv[1])
    jobs = json.loads(sys.argv[2])
    print(json.dumps({name: globals()[job](devices, **settings) for name, (job, settings) in jobs.items()}))
