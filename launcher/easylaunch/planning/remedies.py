"""What would make a run fit. Each remedy is tried before it is offered."""

from collections.abc import Iterator
from dataclasses import replace

from easylaunch.config.tree import with_value
from easylaunch.hardware.chips import Hardware
from easylaunch.optim.optimizers import Adafactor
from easylaunch.planning.search import Fixed, fits_somehow, search
from easylaunch.planning.tracing import LAYERWISE_COPIES, trace_workload
from easylaunch.planning.workload import Workload
from easylaunch.schema.config import Config

_MOST_DEVICES = 16384


def remedies(config: Config, work: Workload, hardware: Hardware, fixed: Fixed) -> Iterator[str]:
    if fixed != Fixed() and fits_somehow(work, hardware, Fixed()):
        layer = search(work, hardware, Fixed())[0].strategy.layer()
        yield "other settings: " + " ".join(f"--{name}.{key} {one[key]}" for name, one in layer.items() for key in one)
        return

    def fits(work: Workload, hardware: Hardware = hardware) -> bool:
        return fits_somehow(work, hardware, Fixed())

    more = hardware
    while more.devices <= _MOST_DEVICES:
        if more != hardware and fits(work, more):
            yield f"{more.devices} devices: --target {more}"
            break
        rows = more.devices * work.batch_size // work.loaded_rows
        if work.loaded_rows % more.devices and fits(replace(work, batch_size=rows), more):
            yield f"{more.devices} devices, with a row for each: --target {more} --train.batch_size {more.devices}"
            break
        more = more.doubled()

    if work.decoder and hasattr(config.data, "seq_len") and not work.generation:
        halvings = (2**power for power in range(1, (config.data.seq_len // 128).bit_length()))
        if by := next((by for by in halvings if fits(replace(work, length=work.length // by))), None):
            yield f"a shorter length: --data.seq_len {config.data.seq_len // by}"

    stateless = tuple(weight._replace(state_itemsize=0) for weight in work.weights)
    with_adafactor = replace(work, weights=stateless, update_copies=LAYERWISE_COPIES)
    if not isinstance(config.optimizer, Adafactor) and fits(with_adafactor):
        yield "a smaller optimizer: --optimizer.type adafactor"

    if work.decoder:
        flags = []
        changed = config
        wanted = {
            ("lora", "rank"): config.lora.rank or 16,
            ("model", "param_dtype"): "bfloat16",
            ("model", "quantization"): "nf4",
        }
        for (section, key), value in wanted.items():
            if getattr(getattr(config, section), key) != value:
                flags.append(f"--{section}.{key} {value}")
                changed = with_value(changed, (section, key), value)
                if fits(trace_workload(changed, hardware.chip)):
                    yield f"LoRA: {' '.join(flags)}"
                    break
