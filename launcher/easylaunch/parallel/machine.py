"""Which accelerators the machine has, whether or not JAX can use them. This imports no JAX."""

import glob
import os
from pathlib import Path

_NVIDIA, _GOOGLE = "0x10de", "0x1ae0"
_TPU_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_ADVICE = {
    "gpu": "pip install 'easylaunch[cuda]', and check that nvidia-smi works",
    "tpu": "pip install 'easylaunch[tpu]'",
}


def attached(root: Path = Path("/")) -> str | None:
    """gpu, tpu or None, from the device files and the PCI bus."""
    if glob.glob("dev/nvidia[0-9]*", root_dir=root):
        return "gpu"
    for device in root.glob("sys/bus/pci/devices/*"):
        try:
            vendor, model, kind = ((device / name).read_text().strip() for name in ("vendor", "device", "class"))
        except OSError:
            continue
        if vendor == _NVIDIA and kind.startswith("0x03"):
            return "gpu"
        if vendor == _GOOGLE and model in _TPU_DEVICES:
            return "tpu"
    return None


def idle_accelerator(platform: str) -> str | None:
    """A plain statement, if JAX is on the CPU of a machine that has something better."""
    if platform != "cpu" or not (present := attached()):
        return None
    hiding = [name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in os.environ]
    advice = f"Check {hiding[0]}, which is {os.environ[hiding[0]]!r}" if hiding else f"Run {_ADVICE[present]}"
    return f"This machine has a {present.upper()}, but JAX is on the CPU. {advice}."
