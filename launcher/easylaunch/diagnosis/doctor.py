"""What `doctor` prints."""

import os

import jax

from easylaunch.build.data import build_data, check_batch_size
from easylaunch.build.model import build_model
from easylaunch.build.planned_length import with_planned_length
from easylaunch.context import Context
from easylaunch.data.settings import Examples
from easylaunch.diagnosis.kernels import check_backends, time_backends
from easylaunch.errors import ConfigError, UsageError
from easylaunch.hardware.machine import attached, nvidia_driver, unused_accelerator_warning
from easylaunch.models import tuning
from easylaunch.models.attention import needs_of
from easylaunch.models.attention_choice import case_of
from easylaunch.models.settings import Transformer
from easylaunch.runs.provenance import versions


def examine(context: Context) -> bool:
    """Prints the versions, the devices and the attention kernels' checks. Returns True if it finds no problem."""
    print("versions  " + ", ".join(f"{name} {version}" for name, version in versions().items()))
    if attached() == "gpu" and (driver := nvidia_driver()):
        print(f"driver    NVIDIA {driver}")
    if jax.default_backend() == "tpu":
        print("hosts     This one alone. Run doctor on each worker of a slice to check all its chips.")
    for device in jax.devices():
        limit = (device.memory_stats() or {}).get("bytes_limit")
        print(f"device {device.id:<3}{device.device_kind}" + (f", {limit / 2**30:.1f} GiB for JAX" if limit else ""))
    for name in filter(os.environ.get, ("XLA_FLAGS", "LIBTPU_INIT_ARGS")):
        print(f"flags     {name}={os.environ[name]}")
    if warning := unused_accelerator_warning(jax.default_backend()):
        print(f"PROBLEM   {warning}")
    print("\nattention, output and gradients against vanilla")
    is_healthy = not warning
    for result in check_backends():
        print(f"  {result.backend:<11}{result.state:<10}{result.detail}", flush=True)
        if result.state == "FAILED":
            is_healthy = False
    if isinstance(context.config.model, Transformer):
        _build(context)
        for key, subject in (("attention", "This config gets"), ("global_attention", "Its layers with no window get")):
            if key in context.record.choices:
                print(f"\n{subject} {context.record.choices[key]}: {context.record.reasons[key]}.")
    return is_healthy


def _build(context: Context) -> None:
    """Builds the model. For chats and pairs the sequence length depends on the data, so any data is read first."""
    if isinstance(context.config.data, Examples) and context.config.data.path is not None and context.row is None:
        build_data(context)
    context.config = with_planned_length(context.config)
    context.layout = build_model(context)


def tune(context: Context) -> None:
    """Times the attention of the config's model, as one device would compute it."""
    model = context.config.model
    if not isinstance(model, Transformer):
        raise ConfigError("--tune times the attention of model.type transformer. Give a config with that.")
    check_batch_size(context)
    _build(context)
    with jax.set_mesh(context.mesh):
        needs = needs_of(context, model, context.record.choices["dtype"])
    case = case_of(context, model, needs)
    description = ", ".join([f"{case.heads} heads of {needs.head_size}", needs.dtype, *sorted(needs.features)])
    print(f"\nforward and backward, {case.rows} × {case.needs.length} tokens, {description}", flush=True)
    timings = time_backends(case, context.log.warning)
    for timing in timings:
        blocks = f"blocks of {timing.block_size}" if timing.block_size else ""
        print(f"  {timing.backend:<11}{blocks:<16}{timing.seconds * 1e3:9.2f} ms")
    try:
        tuning.remember(case, timings)
    except OSError as error:
        raise UsageError(f"The timings cannot be kept: {error.strerror}. Set EASYLAUNCH_CACHE.") from None
    print("New runs of this shape on this kind of device will use the first.")
