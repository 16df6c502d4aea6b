"""easylaunch doctor"""

from dataclasses import dataclass

from easylaunch.cli.arguments import Layers
from easylaunch.context import Context
from easylaunch.reporting.log import Log


@dataclass
class Doctor:
    """Check this machine's devices and kernels. Exits 1 if a kernel is wrong, or an accelerator goes unused."""

    layers: Layers
    tune: bool = False
    """Also time the back ends and block sizes for the config's shapes, and remember the fastest for auto."""

    def __call__(self) -> int:
        config = self.layers.resolve().config
        from easylaunch.diagnosis import doctor
        from easylaunch.training.assembly import on_devices

        with Log(config.log.progress, config.debug) as log, on_devices():
            sound = doctor.examine(Context(config, log))
            if self.tune and sound:
                doctor.tune(Context(config, log))
        return int(not sound)
