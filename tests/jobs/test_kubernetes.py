"""Against a real API server and Job controller. No container runs: the tests say how each pod ends."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest

import submitted
import tiny
from clusters import kubernetes
from clusters.site import until
from submitted import ODD, TOKEN

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cluster(site):
    kubernetes.start(site)


def submit(site, *flags, run=ODD, **options):
    """The working directory stands for a volume that this machine has mounted too."""
    words = ["submit", "--config", "recipe.py", "--run-dir", run, "--submit.type", "kubernetes", "--submit.nodes", 2]
    pool = [
        "--submit.image",
        "example.invalid/train:1",
        "--submit.volumes",
        f"{Path.cwd()}=claim",
        "--submit.mounted_here",
    ]
    return site.easylaunch(*words, *pool, *flags, HF_TOKEN=TOKEN, **options)


def objects(site, kind, run=ODD):
    name = json.loads(Path(run, "job", "job.json").read_text())["name"]
    return json.loads(site.run("kubectl", "get", kind, "-l", f"easylaunch/job={name}", "-o", "json").stdout)["items"]


def new_pods(site, run=ODD):
    def pending():
        found = [pod for pod in objects(site, "pods", run) if pod["status"]["phase"] == "Pending"]
        return len(found) == 2 and sorted(found, key=lambda pod: pod["spec"]["hostname"])

    return until(pending, explain=site.said)


def report(site, pod, exit_status=None, **more):
    """As its kubelet would."""
    state = {"running": {}} if exit_status is None else {"terminated": {"exitCode": exit_status, **more}}
    container = {"name": "train", "state": state, "image": "", "imageID": "", "ready": False, "restartCount": 0}
    phase = {None: "Running", 0: "Succeeded"}.get(exit_status, "Failed")
    patch = json.dumps({"status": {"phase": phase, "containerStatuses": [container]}})
    site.run("kubectl", "patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "-p", patch)


def test_pods_are_replaced_after_75_and_their_command_trains(site, unbroken):
    submitted.write_recipe()
    submit(site, "--submit.python", sys.executable)
    assert submit(site, check=False).returncode == 2 and site.status(ODD)["status"] == "queued"
    Path("recipe.py").unlink()
    for pod in new_pods(site):
        report(site, pod, 75)
    pods, ((config_map,), (service,)) = new_pods(site), (objects(site, kind) for kind in ("configmaps", "services"))
    assert TOKEN not in json.dumps([pods, config_map]) and service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= pods[0]["metadata"]["labels"].items()

    # What the kubelet and the cluster's DNS would provide, in private mounts.
    spec, (container,) = pods[0]["spec"], pods[0]["spec"]["containers"]
    for item in spec["volumes"][0]["configMap"]["items"]:
        (file := Path("volume", item["path"])).parent.mkdir(parents=True, exist_ok=True)
        binary = config_map["binaryData"].get(item["key"])
        file.write_bytes(base64.b64decode(binary) if binary else config_map["data"][item["key"]].encode())
    assert spec["subdomain"] == service["metadata"]["name"]
    Path("hosts").write_text(
        f"127.0.0.1 localhost {spec['hostname']}.{spec['subdomain']}\n" + Path("/etc/hosts").read_text()
    )
    mount = container["volumeMounts"][0]["mountPath"]
    command = [word.replace(mount, str(Path("volume").absolute())) for word in container["command"]]
    private = ["unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts && cd / && exec "$@"', "sh"]
    processes = []
    for pod in pods:
        report(site, pod)
        labels, environment = pod["metadata"]["labels"], site.environment | {"TMPDIR": str(Path.cwd())}
        for variable in pod["spec"]["containers"][0]["env"]:
            source = variable["valueFrom"]
            is_secret = source.get("secretKeyRef") == {"name": "easylaunch", "key": "HF_TOKEN"}
            environment[variable["name"]] = (
                TOKEN if is_secret else labels[source["fieldRef"]["fieldPath"].split("'")[1]]
            )
        processes.append(subprocess.Popen([*site.enter, *private, *command], env=environment))
        site.stack.callback(processes[-1].kill)
    assert site.status(ODD)["status"] == "running"
    for pod, process in zip(pods, processes, strict=True):
        report(site, pod, process.wait(300))
    assert site.ending(ODD)["status"] == "finished" and tiny.curve(ODD) == unbroken
    assert objects(site, "jobs")[0]["status"]["succeeded"] == 2 and len(objects(site, "pods")) == 4
    assert "Finished at step" in site.easylaunch("logs", ODD).stdout
    submitted.assert_text_stayed_text(site.folder / "home", site.folder / "kubernetes")


@pytest.mark.parametrize(
    ("exit_status", "restarts", "ending"), [(2, 20, "failed"), (1, 20, "failed"), (75, 0, "stopped")]
)
def test_a_job_ends_after_a_fault_or_its_last_restart(site, exit_status, restarts, ending):
    submitted.write_recipe()
    submit(site, "--submit.max_restarts", restarts)
    report(site, new_pods(site)[1], exit_status)
    assert site.ending(ODD)["status"] == ending
    assert [pod["status"]["phase"] for pod in objects(site, "pods")] == ["Failed"]


def test_a_pod_that_is_killed_for_its_memory_is_explained_and_not_replaced(site):
    submitted.write_recipe()
    submit(site)
    report(site, new_pods(site)[1], 137, reason="OOMKilled")
    status = site.ending(ODD)
    assert status["status"] == "failed" and "host memory" in status["note"] and "submit.resources" in status["note"]
    assert [pod["status"]["phase"] for pod in objects(site, "pods")] == ["Failed"]


def test_a_run_on_a_volume_that_is_not_mounted_here_can_be_followed_and_cancelled(site):
    submitted.write_recipe()
    flags = [
        "--submit.volumes",
        "/no-such-mount=claim",
        "--data.path",
        "/no-such-mount/words.txt",
        "--submit.no-mounted-here",
    ]
    submit(site, *flags, run=(run := "/no-such-mount/run"))
    name = site.status(run)["job"]
    assert site.status(run)["status"] == "queued" and not Path("/no-such-mount").exists()
    site.easylaunch("cancel", run)
    left = site.run("kubectl", "get", "jobs,pods,services,configmaps", "-l", f"easylaunch/job={name}", "-o", "name")
    assert site.status(run)["status"] == "cancelled" and left.stdout == ""


def test_gpu_and_tpu_manifests_pass_strict_validation_and_a_bad_one_leaves_nothing(site):
    submitted.write_recipe()
    Path("tpu.toml").write_text("""
        [submit]
        tpus_per_node = 4
        gpus_per_node = 0
        node_selector = { "cloud.google.com/gke-tpu-topology" = "2x4", y = "1e3" }
        annotations = { "gke-gcsfuse/volumes" = "true" }
        volumes = { "/data" = { csi = { driver = "gcsfuse.csi.storage.gke.io" } } }
        container.securityContext.capabilities.add = ["IPC_LOCK"]
        container.resources.limits = { "rdma/ib" = "1" }
        container.env = [{ name = "NODE", valueFrom.fieldRef.fieldPath = "spec.nodeName" }]
    """)
    cloud = ["--run-dir", f"gs://bucket/{ODD}", "--data.path", "gs://bucket/text.txt", "--submit.image", "train:1"]
    cloud += ["--train.batch_size", 64]
    for layers in ([], ["--config", "tpu.toml"]):
        words = ["submit", "--config", "recipe.py", "--config", "kubernetes-gpu", *layers, *cloud, "--dry-run"]
        manifests = site.easylaunch(*words).stdout
        taken = site.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f", "-", given=manifests)
        assert len(taken.stdout.splitlines()) == 3
    before = site.run("kubectl", "get", "jobs,services,configmaps", "-o", "name").stdout
    refused = submit(site, "--submit.pod", "toleratons=[]", check=False)
    assert refused.returncode == 1 and "toleratons" in refused.stderr and not Path(ODD).exists()
    assert site.run("kubectl", "get", "jobs,services,configmaps", "-o", "name").stdout == before
