"""Two nodes with two make-believe GPUs each, and a partition whose jobs preempt the others."""

import os
import socket

from clusters.site import until

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=h1 NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=102400 Gres=gpu:h100:2
NodeName=n2 NodeHostname=h2 NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=102400 Gres=gpu:h100:2
PartitionName=batch Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
PartitionName=preset Nodes=ALL DefCpuPerGPU=1 DefMemPerGPU=1000
"""


def start(site):
    assert os.path.exists("/usr/sbin/slurmctld"), "install Slurm as .ci/run does"
    (root := site.folder / "slurm").mkdir(0o700)
    (key := root / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    host = socket.gethostname().split(".")[0]
    (root / "slurm.conf").write_text(_CONFIG.format(host=host, root=root))
    for number in range(2):  # Slurm takes any file for a GPU.
        (root / f"gpu{number}").touch()
    (root / "gres.conf").write_text(f"Name=gpu Type=h100 File={root}/gpu[0-1]\n")
    site.environment["SLURM_CONF"] = str(root / "slurm.conf")
    files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    site.start("munged", "munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
    until((root / "munge.socket").exists, 30, site.said)
    site.start("slurmctld", "slurmctld", "-D")
    for node in ("n1", "n2"):
        site.start(node, "slurmd", "-D", "-N", node)
    until(
        lambda: site.run("sinfo", "-h", "-p", "batch", "-o", "%D %t", check=False).stdout == "2 idle\n", 60, site.said
    )
    site.stack.callback(until, lambda: not site.run("squeue", "-h").stdout, 60)
    site.stack.callback(site.run, "scancel", "--user=root")
