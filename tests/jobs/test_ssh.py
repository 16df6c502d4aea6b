"""Against a real sshd, which is two hosts."""

import json
from pathlib import Path

import pytest

import submitted
import tiny
from clusters import sshd
from clusters.site import until
from submitted import ODD, TOKEN, step

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def submit(site):
    flags = ["--submit.type", "ssh", "--submit.ssh_flags", "-F", sshd.start(site), "--submit.poll", "1s"]

    def submit(*more, **options):
        words = ["submit", "--config", "recipe.py", "--run-dir", ODD, *flags, "--submit.hosts", "first", "second"]
        return site.easylaunch(*words, *more, HF_TOKEN=TOKEN, **options)

    return submit


def state():
    return json.loads(Path(ODD, "job", "state.json").read_text())


def test_a_job_outlives_its_connections_and_restarts_from_its_checkpoint_when_a_worker_is_killed(
    site, submit, unbroken
):
    (brake := submitted.write_recipe()).touch()
    submit("--checkpoint.interval", "2s")
    Path("recipe.py").unlink()
    until(step, explain=lambda: f"{state()}")

    (lock,) = Path(site.environment["EASYLAUNCH_CACHE"]).glob(f"jobs/{tiny.record(ODD)['job']}/watcher.lock")
    submitted.kill_daemon(lock)
    alone = step()
    until(lambda: step() > alone + 3 and tiny.checkpoints(ODD))
    assert not any(words[0] == "ssh" and "second" in words for _, words in submitted.command_lines())
    assert not any(TOKEN in " ".join(words) for _, words in submitted.command_lines())
    submitted.assert_text_stayed_text(site.folder, lock.parent)
    status = site.status(ODD)
    assert (
        status["status"] == "running" and "watcher had died" in status["note"] and "export HF_TOKEN" in status["note"]
    )
    assert "export" not in site.easylaunch("status", ODD, HF_TOKEN=TOKEN).stdout

    assert submitted.kill_processes(state()["attempt"], lambda words: words[-2] == "1")
    until(lambda: state().get("restarts") == 1, explain=lambda: f"{state()}")
    brake.unlink()
    assert site.ending(ODD)["status"] == "finished" and tiny.curve(ODD) == unbroken
    assert "Process 1 of 2" in site.easylaunch("logs", ODD, "--process", "second").stdout
    assert Path(ODD, "train.log").read_text().count("Resuming from step") == 1


def test_hosts_that_cannot_be_used_are_refused_before_anything_is_created(site, submit):
    submitted.write_recipe()
    refused = submit("--submit.hosts", "first", "stranger", check=False)
    assert refused.returncode == 1 and "stranger" in refused.stderr and "Host key verification failed" in refused.stderr
    # The sshd has a /var of its own.
    unseen = next(path for path in Path("/var").iterdir() if path.is_dir() and path.name != "empty")
    refused = submit("--data.tokenizer", unseen, check=False)
    assert refused.returncode == 2 and f"data.tokenizer {unseen} cannot be seen from first" in refused.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["recipe.py", "text.txt", "words.txt"]
