"""The target `tpu_vm`: a queued resource that is recreated after each preemption, or an existing TPU."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from easylaunch.config.units import seconds
from easylaunch.errors import ConfigError, SubmitError
from easylaunch.jobs.fleet import Fleet, HostsFailed, HostsLost, HostsPending
from easylaunch.jobs.target import client, is_under, refuse_local_paths
from easylaunch.schema.submit import TpuVm

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_QUOTA = "Ask for more TPU quota in this zone, or try another zone, a smaller slice or submit.spot."


class TpuSlice(Fleet):
    shares_disk = False
    shares_gpus = False
    extras = ("tpu",)
    settings: TpuVm

    def __init__(self, settings: TpuVm, submission: Any) -> None:
        super().__init__(settings, submission)
        self.name = settings.tpu_name or submission.name
        self.patience = None if settings.tpu_name else seconds(settings.patience)
        self.parallel_limit = 1 if settings.tpu_name else None
        self._project = settings.project
        self._addresses = list[str]()

    def check(self, paths: Mapping[str, list[str]]) -> None:
        if self.settings.tpu_name:
            self.require("zone")
        else:
            self.require("zone", "accelerator")
        refuse_local_paths(paths, self.settings.mounts, "a TPU VM", ", or a path in one of submit.mounts")
        if self.settings.accelerator:
            self._runtime()

    def is_job_only_path(self, path: str) -> bool:
        return bool(is_under(path, self.settings.mounts))

    def _runtime(self) -> str:
        generation = re.fullmatch(r"(\w+)-\d+", self.settings.accelerator or "")
        if runtime := self.settings.runtime or (generation and _RUNTIMES.get(generation[1])):
            return runtime
        known = ", ".join(f"{name}-N" for name in _RUNTIMES)
        raise ConfigError(
            f"submit.accelerator {self.settings.accelerator} is none of {known}. Mend it, or set submit.runtime."
        )

    def _gcloud(self, group: str, verb: str, *flags: str) -> list[str]:
        project = self._project = self._project or self.submission.state().get("project")
        location = [f"--zone={self.settings.zone}"]
        if project:
            location.append(f"--project={project}")
        track = ["alpha"] if "--tunnel-through-iap" in flags else []  # Only gcloud alpha has that flag.
        return ["gcloud", *track, "compute", "tpus", group, verb, self.name, *location, *flags]

    def _create_command(self) -> list[str]:
        flags = [
            f"--node-id={self.name}",
            f"--accelerator-type={self.settings.accelerator}",
            f"--runtime-version={self._runtime()}",
        ]
        if self.settings.spot:
            flags.append("--spot")
        return self._gcloud("queued-resources", "create", *flags, *self.settings.create_flags, "--quiet")

    def _delete_command(self) -> list[str]:
        return self._gcloud("queued-resources", "delete", "--force", "--quiet")

    def _describe(self, group: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads(client(self._gcloud(group, "describe", "--format=json", "--quiet"))))
        except SubmitError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def hosts(self) -> list[str]:
        """The names of the workers. Until the slice is ready, only the first is known."""
        count = len(self._addresses) or self.submission.state().get("workers", 1)
        return [f"worker-{index}" for index in range(count)]

    def command(self, host: int) -> list[str]:
        return self._gcloud(
            "tpu-vm", "ssh", f"--worker={host}", "--command=bash -s", "--quiet", *self.settings.ssh_flags
        )

    def coordinator(self) -> str:
        return self._addresses[0]

    def python(self) -> str | None:
        return self.settings.python

    def preview(self) -> str:
        workers = "# Each worker gets what the first does, with its number and their count.\n" + super().preview()
        if self.settings.tpu_name:
            return workers
        deletion = f"# At the end, and after a preemption\n{shlex.join(self._delete_command())}\n"
        return f"{shlex.join(self._create_command())}\n\n{workers}\n{deletion}"

    def probe(self, paths: Mapping[str, list[str]]) -> None:
        super().probe(paths)
        self._project = self._project or client(["gcloud", "config", "get", "project", "--quiet"]).decode().strip()
        if not self._project:
            raise ConfigError("gcloud has no project. Set submit.project.")
        if self.settings.tpu_name and not self._describe("tpu-vm"):
            raise ConfigError(
                f"submit.tpu_name: there is no TPU {self.name} in {self.settings.zone}. Check the name and zone."
            )
        if not self.settings.tpu_name and self._describe("queued-resources"):
            fault = f"A queued resource {self.name} exists, and no job of this run knows of it"
            raise ConfigError(f"{fault}. If it is not needed: {shlex.join(self._delete_command())}")

    def location_fields(self) -> dict[str, Any]:
        return {"id": self.name, "project": self._project}

    def announcement(self) -> str | None:
        if self.settings.tpu_name:
            return None
        kind = f"{'a spot' if self.settings.spot else 'an on-demand'} {self.settings.accelerator}"
        return f"Creating {self.name}, {kind} in {self.settings.zone}. It is billed once it is active."

    def start(self) -> str:
        try:
            super().start()
        except BaseException as error:
            try:
                self.release()
            except SubmitError:
                raise SubmitError(f"{error}\n{self.billing_warning()}") from None
            raise
        if self.settings.tpu_name:
            return f"Started a detached job on {self.name}, which stays when the run ends."
        return (
            f"A watcher on this machine deletes {self.name} when the run ends. If that or this machine stops, the TPU "
            f"stays and is billed.\n  To take over: easylaunch status {shlex.quote(str(self.submission.run))}\n"
            f"  To delete it: {shlex.join(self._delete_command())}"
        )

    def acquire(self) -> None:
        if self.settings.tpu_name:
            return
        self.release()
        self.submission.update(created=True)  # Recorded first, so that a kill cannot leave an untracked TPU.
        try:
            client(self._create_command(), timeout=1800)
        except SubmitError as error:
            if "ALREADY_EXISTS" not in str(error):  # It was absent just now, so gcloud has sent the request twice.
                raise SubmitError(_with_quota_advice(f"{self.name} cannot be created. {error}")) from None

    def check_ready(self) -> None:
        if not self.settings.tpu_name:
            resource = (self._describe("queued-resources") or {}).get("state", {"state": "deleted"})
            if (state := resource.get("state", "")) == "FAILED":
                reason = resource.get("failedData", {}).get("error", {}).get("message", "Google gives no reason.")
                fault = _with_quota_advice(f"{self.name} cannot be created: {reason}")
                raise HostsLost(fault) if self.submission.state().get("restarts") else HostsFailed(fault)
            if state in ("SUSPENDING", "SUSPENDED", "DELETING", "deleted"):
                raise HostsLost(f"{self.name} is {state.lower()}.")
            if state != "ACTIVE":
                raise HostsPending(f"{self.name} is {state.lower().replace('_', ' ')}.")
            if self.submission.state().get("started"):
                return
        node = self._describe("tpu-vm") or {"state": "deleted"}
        state = node.get("state", "")
        fault = f"{self.name} is {state.lower()}."
        if state in ("PREEMPTED", "TERMINATED", "STOPPED", "DELETING", "HIDDEN", "UNKNOWN", "deleted"):
            if self.settings.tpu_name:
                raise HostsFailed(f"{fault} It is yours, so it is not made again.")
            raise HostsLost(fault)
        if state != "READY":
            raise HostsPending(fault)
        self._addresses = [endpoint["ipAddress"] for endpoint in node["networkEndpoints"]]

    def release(self) -> None:
        if not self.submission.state().get("created"):
            return
        try:
            client(self._delete_command(), timeout=1800)
        except SubmitError as error:
            if "NOT_FOUND" not in str(error):
                raise
        self.submission.update(created=False)

    def billing_warning(self) -> str | None:
        if not self.submission.state().get("created"):
            return None
        return f"The TPU {self.name} may still be billed. To delete it by hand: {shlex.join(self._delete_command())}"


def _with_quota_advice(fault: str) -> str:
    return f"{fault}\n{_QUOTA}" if re.search("quota|RESOURCE_EXHAUSTED", fault, re.IGNORECASE) else fault
