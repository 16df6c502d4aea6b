"""Through the real gcloud, against a mock of the API, a real sshd and an emulated bucket."""

import json
import sys
from pathlib import Path

import pytest

import submitted
import tiny
from clusters import sshd, tpu_api
from clusters.site import until
from soaking import servers
from submitted import ODD, TOKEN

pytestmark = pytest.mark.slow

RUN = f"gs://bucket/{ODD}"
SLICE = ["--submit.accelerator", "v6e-16", "--submit.spot", "--skip-fit-check"]  # Its two hosts have one CPU each.
_COPY = "import sys; from easylaunch.runs.folder import RunFolder as F; {}"


@pytest.fixture(scope="module")
def api(site):
    site.stack.enter_context(servers.servers(site.enter, site.folder / "outage"))
    sshd.start(site)
    return tpu_api.start(site)


@pytest.fixture
def cloud(api, site):
    api.reset()
    submitted.write_recipe()
    upload = _COPY.format("F('gs://bucket').write('words.txt', open('words.txt', 'rb').read())")
    site.run(sys.executable, "-c", upload)
    return api


def submit(site, run, *flags, **options):
    words = ["submit", "--config", "recipe.py", "--run-dir", run, "--data.path", "gs://bucket/words.txt"]
    place = ["--submit.type", "tpu_vm", "--submit.zone", "us-east5-b", "--submit.poll", "3s"]
    return site.easylaunch(*words, *place, *flags, HF_TOKEN=TOKEN, **options)


def logs(site):
    return {path: path.read_text() for path in Path(site.environment["EASYLAUNCH_CACHE"]).glob("jobs/*/host-0/*/0.log")}


def test_a_spot_slice_is_created_preempted_made_again_and_deleted(site, cloud, unbroken):
    (brake := Path("brake")).touch()
    cloud.change(born="WAITING_FOR_RESOURCES")
    said = submit(site, RUN, *SLICE, "--submit.python", sys.executable, "--checkpoint.interval", "3s").stderr
    ((name, _),) = cloud.read()["slices"].items()
    assert f"Creating {name}, a spot v6e-16 in us-east5-b" in said and f"queued-resources delete {name}" in said
    ((_, place, request),) = cloud.read()["calls"]
    node = request["tpu"]["nodeSpec"][0]["node"]
    assert place == "projects/paying/locations/us-east5-b" and request["spot"] == {}
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v6e-16", "v2-alpha-tpuv6e")

    # The watcher dies, and gcloud's default project changes.
    submitted.kill_daemon(Path(site.environment["EASYLAUNCH_CACHE"], "jobs", name, "watcher.lock"))
    found = site.easylaunch("status", RUN, "--json", HF_TOKEN=TOKEN, CLOUDSDK_CORE_PROJECT="other").stdout
    status = json.loads(found)
    assert status["status"] == "queued" and "may still be billed" in status["note"] and "waiting for" in status["note"]
    cloud.change(slices={name: "ACTIVE"}, born="ACTIVE")

    log = until(lambda: next((path for path, text in logs(site).items() if "step  10/" in text), None), 400, site.said)
    submitted.assert_text_stayed_text(site.folder, log.parents[2])
    cloud.change(slices={name: "SUSPENDED"})
    assert submitted.kill_processes(log.parent.name)
    brake.unlink()
    until(lambda: len(cloud.read()["calls"]) == 4, 400, lambda: site.easylaunch("logs", RUN, "--process", "job").stdout)
    assert site.ending(RUN)["status"] == "finished" and cloud.read()["slices"] == {}
    assert [call[:2] for call in cloud.read()["calls"]] == [["create", place], ["delete", place]] * 2
    site.run(
        sys.executable, "-c", _COPY.format("F('run').write('metrics.jsonl', F(sys.argv[1]).read('metrics.jsonl'))"), RUN
    )
    assert tiny.curve() == unbroken and "esum" in site.easylaunch("logs", RUN).stdout


def test_a_quota_error_is_explained_whether_it_comes_at_once_or_later(site, cloud):
    # The API answers 429, which gcloud would retry for half a minute.
    cloud.change(refuse=[403, "RESOURCE_EXHAUSTED", "Quota limit 'TPUV6EPerProjectPerZone' has been exceeded."])
    refused = submit(site, "gs://bucket/quota", *SLICE, check=False)
    assert refused.returncode == 1 and "TPUV6EPerProjectPerZone" in refused.stderr and "Ask for more" in refused.stderr
    assert site.easylaunch("status", "gs://bucket/quota", check=False).returncode == 2
    cloud.change(refuse=None, born="FAILED")
    submit(site, "gs://bucket/quota", *SLICE)
    until(lambda: len(cloud.read()["calls"]) == 2)
    status = site.ending("gs://bucket/quota")
    assert status["status"] == "failed" and "Ask for more" in status["note"] and cloud.read()["slices"] == {}


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.sampled(2)
def test_a_failed_install_is_explained_and_only_our_own_slice_is_deleted(site, cloud, is_ours):
    """No registry can be reached from the namespace."""
    cloud.change(nodes=["theirs"])
    run, where = f"gs://bucket/install-{is_ours}", SLICE if is_ours else ["--submit.tpu_name", "theirs"]
    submit(site, run, *where, "--submit.env", "PIP_NO_INDEX=1", "UV_OFFLINE=1", "--submit.setup", "sleep() { :; }")
    until(lambda: len(cloud.read()["calls"]) == 2 or not is_ours)
    status = site.ending(run)
    assert status["status"] == "failed" and "the install has failed" in status["note"]
    assert [call[0] for call in cloud.read()["calls"]] == (["create", "delete"] if is_ours else [])
