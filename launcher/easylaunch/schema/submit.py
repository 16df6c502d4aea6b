"""The settings of each place that a job can be submitted to."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from easylaunch.config.fields import Convert, OneOf, Settings
from easylaunch.config.units import Count, Duration, Natural, seconds
from easylaunch.hardware.chips import CHIPS, Hardware, chip_named
from easylaunch.hardware.machine import has_usable_gpu

if TYPE_CHECKING:
    from easylaunch.jobs.submission import Submission
    from easylaunch.jobs.target import Target

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD)(_|$)(?!PATH|FILE|DIR)|_KEY$", re.IGNORECASE)
_OWN_DIRECTIVES = re.compile(
    r"(^|\s)(--(nodes|ntasks|ntasks-per-node|time|signal|array|job-name|no-requeue|wrap|export)(=|\s|$)|-[NntaJ])"
)


def _line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("must be one line of text")
    return text


def _name(text: str) -> str:
    if not re.fullmatch(r"[^\s-]\S*", _line(text)):
        raise ValueError("is not a name: it has a space, or starts with a dash")
    return text


def _gpu(text: str) -> str:
    if not (chip := chip_named(text)) or chip.platform != "gpu":
        known = ", ".join(name for name, chip in CHIPS.items() if chip.platform == "gpu")
        raise ValueError(f"is none of {known}. Leave it out for another")
    return chip.name


Line = Annotated[str, Convert("line of text", _line)]
Name = Annotated[str, Convert("name", _name)]
Gpu = Annotated[str, Convert("GPU", _gpu)]
_GKE_TPUS = {
    "tpu-v4-podslice": "v4",
    "tpu-v5-lite-podslice": "v5litepod",
    "tpu-v5p-slice": "v5p",
    "tpu-v6e-slice": "v6e",
}


@dataclass(frozen=True, kw_only=True)
class Submit(Settings):
    """The keys that all targets share."""

    setup: tuple[str, ...] = ()
    """Shell commands that run on each host before training, in the shell that then starts it."""
    env: dict[str, str] = field(default_factory=dict)
    """Environment variables for each host. The values are never expanded."""
    secrets: tuple[str, ...] = ()
    """Names of environment variables, such as HF_TOKEN, whose values reach the job without being written down."""
    python: Line | None = None
    """The Python that runs the job. By default the one that submits it; in an image, python3."""
    max_restarts: Natural = 20
    """How many times the job is restarted, after exit status 75 or the loss of a host."""
    grace: Duration = 300.0
    """The time that a job gets to save, between the signal to stop and being killed."""

    is_elsewhere: ClassVar = True

    @property
    def hardware(self) -> str | None:
        """The job's hardware in the form that `plan --target` takes, or None if the settings do not say."""
        return None

    def accelerator_platform(self) -> str | None:
        """The job's accelerator: gpu, tpu or None. Called on the job's hosts, whose GPUs it has by default."""
        return "gpu" if has_usable_gpu(os.environ) else None

    def problems(self) -> Iterator[str]:
        for name in self.env:
            if not _VARIABLE.fullmatch(name):
                yield f"env has {name!r}, which cannot name a variable. Use letters, digits and _."
            elif _SECRET.search(name) or name in self.secrets:
                yield f"env would write {name} into scripts and configs. Export it here, and name it in submit.secrets."
        if not all(map(_VARIABLE.fullmatch, self.secrets)):  # What was written may be the secret itself.
            yield "secrets takes the names of variables, such as HF_TOKEN, and no values. Export those here."
        for key, texts in ("setup", self.setup), ("env", self.env.values()):
            if any("\0" in text for text in texts):
                yield f"{key} has a NUL character, which no shell can hold. Remove it."


@dataclass(frozen=True, kw_only=True)
class Local(Submit):
    """A detached job on this machine."""

    is_elsewhere = False

    processes_per_node: Count = 1
    """Processes on each host. They split its GPUs."""
    poll: Duration = 2.0
    """Time between polls of the processes."""

    def create(self, submission: "Submission") -> "Target":
        from easylaunch.jobs.machines import ThisMachine

        return ThisMachine(self, submission)


@dataclass(frozen=True, kw_only=True)
class SSH(Submit):
    """A detached job on hosts that your own ssh reaches without a prompt."""

    hosts: tuple[Name, ...] = ()
    """The hosts, as ssh takes them: a name from ~/.ssh/config, or USER@HOST."""
    processes_per_node: Count = 1
    """Processes on each host. They split its GPUs."""
    ssh_flags: tuple[Line, ...] = ()
    """Further arguments of ssh."""
    install: bool = False
    """Make a Python environment on each host, with the versions that are installed here."""
    packages: tuple[Name, ...] = ()
    """Further packages to install for your recipe, as pip takes them."""
    poll: Duration = 15.0
    """Time between polls of the hosts."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if len(set(self.hosts)) < len(self.hosts):
            yield "hosts has one host twice. For several processes on a host, set submit.processes_per_node."
        if self.install and self.python:
            yield "install makes a Python of its own. Remove it, or submit.python."
        if self.packages and not self.install:
            yield "packages is for an install. Set submit.install."

    def create(self, submission: "Submission") -> "Target":
        from easylaunch.jobs.machines import SshHosts

        return SshHosts(self, submission)


@dataclass(frozen=True, kw_only=True)
class Slurm(Submit):
    """A batch job, submitted from a machine that shares its disks with the nodes."""

    nodes: Count = 1
    """Nodes in the job."""
    gpus_per_node: Natural = 0
    """GPUs on each node."""
    gpu_kind: Gpu | None = None
    """The kind of GPU, such as h100, for checking that the run fits. It is not passed to Slurm."""
    processes_per_node: Count = 1
    """Processes on each node. They split its GPUs."""
    cpus_per_task: Count | None = None
    """Cores for each process. By default 8 for each GPU, or the GPUs' share of the node if that is less."""
    time: Duration | None = None
    """Time limit of each allocation; the job is requeued until the run is done. By default the partition's limit."""
    grace: Duration | None = None  # type: ignore[assignment]
    """How long before the time limit the job is told to save. By default 5m, or a quarter of the limit if less."""
    partition: Line | None = None
    """Slurm's partition."""
    account: Line | None = None
    """The account to charge."""
    directives: tuple[Line, ...] = ()
    """Further options of sbatch, as they would follow #SBATCH: "--mem=0"."""

    @property
    def hardware(self) -> str | None:
        return f"{self.gpu_kind}:{self.gpu_count}x{self.nodes}" if self.gpu_kind and self.gpu_count else None

    def directive(self, option: str) -> str | None:
        """The last value that `directives` gives an option such as --mem or -c. It is empty if the option has none."""
        value = r"(?:[=\s]+(?!-)|(?=\s|$))" if option.startswith("--") else r"\s*"
        found = re.findall(rf"(?:^|\s){option}{value}(\S*)", " ".join(self.directives))
        return found[-1].strip("\"'") if found else None

    @property
    def gpu_count(self) -> int:
        """The GPUs on each node. Many clusters need them requested in a directive, such as --gres=gpu:h100:4."""

        def count(requests: str | None) -> int:
            numbers = (request.rpartition(":")[2] for request in (requests or "").split(",") if request)
            return sum(int(number) if number.isdecimal() else 1 for number in numbers)

        gres = [request for request in (self.directive("--gres") or "").split(",") if request.split(":")[0] == "gpu"]
        return (
            count(self.directive("--gpus-per-node"))
            or self.gpus_per_node
            or count(",".join(gres))
            or count(self.directive("--gpus-per-task")) * self.processes_per_node
            or math.ceil(count(self.directive("--gpus") or self.directive("-G")) / self.nodes)
        )

    def accelerator_platform(self) -> str | None:
        return "gpu" if self.gpu_count else None

    def derived(self) -> dict[str, Any]:
        return {"grace": min(300.0, seconds(self.time) / 4) if self.time else 300.0}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.time and self.grace and seconds(self.grace) >= seconds(self.time):
            yield "grace is as long as submit.time, so the job would be warned as it starts. Shorten it."
        elif self.time and seconds(self.time) - seconds(self.grace or 1) <= 120:  # The warning may be a minute early.
            yield f"time leaves no time to train. A number is seconds; for minutes write {seconds(self.time):g}m."
        if self.grace and seconds(self.grace) > 65535:
            yield "grace is past the 18 hours that Slurm can count. Shorten it."
        if self.gpus_per_node % self.processes_per_node:
            yield f"processes_per_node {self.processes_per_node} cannot split {self.gpus_per_node} GPUs. Use a divisor."
        for directive in self.directives:
            if not directive.startswith("-"):
                yield f'directives has {directive!r}, which is no option. Write it as in "--mem=0".'
            elif _OWN_DIRECTIVES.search(directive):
                yield f"directives has {directive!r}, which submit writes itself. Use the keys of [submit]."

    def create(self, submission: "Submission") -> "Target":
        from easylaunch.jobs.slurm import SlurmJob

        return SlurmJob(self, submission)


@dataclass(frozen=True, kw_only=True)
class TpuVm(Submit):
    """A Cloud TPU slice, through gcloud."""

    accelerator: Annotated[Name | None, OneOf("slice")] = None
    """The slice to create, such as v6e-8 or v5p-64. It is deleted when the job ends."""
    tpu_name: Annotated[Name | None, OneOf("slice")] = None
    """The name of an existing TPU, to use instead of creating one. It is never deleted."""
    zone: Name | None = None
    """Where the TPU is, such as us-east5-b."""
    project: Name | None = None
    """The Google Cloud project. By default gcloud's current one when you submit."""
    spot: bool = False
    """Create a spot slice, which is cheaper and can be preempted."""
    runtime: Name | None = None
    """The VM's software version. By default the one for the TPU's generation."""
    create_flags: tuple[Line, ...] = ()
    """Further arguments of `queued-resources create`, such as "--network=mine"."""
    ssh_flags: tuple[Line, ...] = ()
    """Further arguments of `tpu-vm ssh`, such as "--internal-ip"."""
    mounts: tuple[Line, ...] = ()
    """Folders that every worker has once submit.setup has run. Paths under them are not refused."""
    python: Line | None = None
    """The Python that runs the job. By default one is installed, with the versions that are installed here."""
    packages: tuple[Name, ...] = ()
    """Further packages to install for your recipe, as pip takes them."""
    poll: Duration = 60.0
    """Time between polls of the slice."""
    patience: Duration = 1800.0
    """How long to wait for the workers of a created, active slice to answer, before giving it up."""

    @property
    def hardware(self) -> str | None:
        return self.accelerator if chip_named((self.accelerator or "").rpartition("-")[0]) else None

    def accelerator_platform(self) -> str | None:
        return "tpu"

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.packages and self.python:
            yield "packages is for the Python that is installed. Remove it, or submit.python."
        if self.tpu_name:
            for key in ("spot", "runtime", "create_flags", "patience"):
                if getattr(self, key) != getattr(TpuVm, key):
                    yield f"{key} is for a slice that is created. Remove it, or give submit.accelerator instead."

    def create(self, submission: "Submission") -> "Target":
        from easylaunch.jobs.tpu import TpuSlice

        return TpuSlice(self, submission)


@dataclass(frozen=True, kw_only=True)
class Kubernetes(Submit):
    """An Indexed Job with one pod for each node, through kubectl."""

    image: Name | None = None
    """The container image, with bash, Python and easylaunch's dependencies. easylaunch itself comes with the job."""
    nodes: Count = 1
    """Pods in the job."""
    gpus_per_node: Natural = 0
    """GPUs (nvidia.com/gpu) for each pod."""
    gpu_kind: Gpu | None = None
    """The kind of GPU, such as h100, for checking that the run fits. It does not select nodes."""
    tpus_per_node: Natural = 0
    """TPU chips (google.com/tpu) for each pod."""
    resources: dict[str, str] = field(default_factory=dict)
    """Further requests and limits of each pod, such as cpu, memory and RDMA devices."""
    node_selector: dict[str, str] = field(default_factory=dict)
    """Labels that a node must have."""
    volumes: dict[str, str | dict[str, Any]] = field(default_factory=dict)
    """Mount path → the name of a PersistentVolumeClaim, or any volume source as a table."""
    mounted_here: bool = False
    """This machine has those volumes at the same paths, so `status` can read the run."""
    secret_name: Name = "easylaunch"
    """The Secret that has a key for each of submit.secrets."""
    namespace: Name | None = None
    """The Kubernetes namespace. By default kubectl's current one when you submit."""
    context: Name | None = None
    """The kubectl context. By default the current one when you submit."""
    labels: dict[str, str] = field(default_factory=dict)
    """Labels for the Job and its pods."""
    annotations: dict[str, str] = field(default_factory=dict)
    """Annotations for the pods."""
    pod: dict[str, Any] = field(default_factory=dict)
    """Further fields of the pod's spec, such as tolerations and serviceAccountName."""
    container: dict[str, Any] = field(default_factory=dict)
    """Further fields of the container, such as securityContext. Lists and tables are added to those of submit."""

    @property
    def hardware(self) -> str | None:
        tpu = _GKE_TPUS.get(self.node_selector.get("cloud.google.com/gke-tpu-accelerator", ""))
        if tpu and self.tpus_per_node:
            return str(Hardware(CHIPS[tpu], self.nodes * self.tpus_per_node, 1, 0))
        return f"{self.gpu_kind}:{self.gpus_per_node}x{self.nodes}" if self.gpu_kind and self.gpus_per_node else None

    def accelerator_platform(self) -> str | None:
        if self.tpus_per_node or "google.com/tpu" in self.resources:
            return "tpu"
        has_gpus = any(re.match(r"nvidia\.com/(gpu|mig)", name) for name in self.resources)
        return "gpu" if self.gpus_per_node or has_gpus else None

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self._container_problems()
        if self.gpus_per_node and self.tpus_per_node:
            yield "gpus_per_node and submit.tpus_per_node are both set. Keep one."
        for path in self.volumes:
            if not path.startswith("/"):
                yield f"volumes has the mount path {path!r}. Start it with /."
        for key in self.pod.keys() & {"containers", "volumes", "restartPolicy", "subdomain", "hostname"}:
            where = "submit.container" if key == "containers" else "the keys of [submit]"
            yield f"pod has {key}, which submit writes itself. Use {where}."

    def _container_problems(self) -> Iterator[str]:
        for key in sorted(self.container.keys() & {"name", "image", "command", "args"}):
            yield f"container has {key}, which submit writes itself. Use submit.image, submit.setup or submit.python."
        for key in ("env", "ports", "volumeMounts"):
            items = self.container.get(key, [])
            if not isinstance(items, list | tuple) or not all(isinstance(item, dict) for item in items):
                yield f"container has {key}, which must be a list of tables. Write it as in a pod's manifest."
            elif key == "env":
                for name in (str(item.get("name")) for item in items if "value" in item):
                    if _SECRET.search(name) or name in self.secrets:
                        yield f"container would write {name} into manifests and configs. Name it in submit.secrets."
        resources = self.container.get("resources", {})
        if not isinstance(resources, dict) or resources.keys() - {"requests", "limits", "claims"}:
            yield "container has resources, which takes requests, limits and claims. Or use submit.resources."

    def create(self, submission: "Submission") -> "Target":
        from easylaunch.jobs.kubernetes import KubernetesJob

        return KubernetesJob(self, submission)
