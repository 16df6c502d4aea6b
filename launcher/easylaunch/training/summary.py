"""What a run says of itself as it starts."""

from easylaunch.config.tree import settings
from easylaunch.context import Context
from easylaunch.reporting.figures import count
from easylaunch.training.assembly import Parts


def summary(context: Context, parts: Parts, folder: str, row_length: int | None) -> str:
    config, mesh, layout = context.config, context.mesh, context.layout
    kinds = {one.key[0]: one.value.rsplit(":", 1)[-1] for one in settings(config) if one.picks_class}
    choices = [
        f"{key} {value}" for key, value in context.choices.items() if key not in ("micro_batch_size", *context.reasons)
    ]
    trainable = f", of which {parts.updater.size:,} train" if parts.updater.size < layout.size else ""
    rows = config.train.batch_size * context.total_steps
    data = [
        *([] if parts.loader.is_endless else [f"{len(parts.data.train):,} rows"]),
        *(
            f"{value:,} {name}" if isinstance(value, int) else f"{name} {value}"
            for name, value in parts.data.notes.items()
        ),
    ]
    batch = f"{config.train.batch_size} rows" + (f" × {row_length} tokens" if row_length else "")
    tokens = f", up to {count(rows * row_length)} tokens" if row_length else ""
    axes = " × ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    epochs = "" if parts.loader.is_endless else f", {min(rows, parts.loader.limit) / len(parts.data.train):.3g} epochs"
    processes = f", in {context.hosts.count} processes" if context.hosts.count > 1 else ""
    lines = {
        "run": folder,
        "model": ", ".join([kinds["model"], *choices]),
        **{key: f"{context.choices[key]}: {reason}" for key, reason in context.reasons.items()},
        "parameters": f"{layout.size:,}{trainable}",
        "mesh": f"{axes} on {mesh.size} × {mesh.devices.flat[0].device_kind}{processes}",
        "data": ", ".join(data),
        "batch": f"{batch}; a device computes {context.choices['micro_batch_size']} at once",
        "length": f"{context.total_steps:,} steps{tokens}{epochs}",
        "optimizer": f"{kinds['optimizer']}, peak rate {context.lr:g}, {kinds['scheduler']} schedule",
    }
    return "\n".join(f"{name:<10} {text}" for name, text in lines.items())
