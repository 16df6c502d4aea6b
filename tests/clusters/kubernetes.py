"""etcd, the API server and the controllers. There is no kubelet: tests say what becomes of each pod."""

import json

from clusters.site import until


def start(site):
    (root := site.folder / "kubernetes").mkdir()
    site.run("ssh-keygen", "-q", "-t", "rsa", "-b", "2048", "-m", "PEM", "-N", "", "-f", root / "accounts.key")
    (root / "tokens.csv").write_text("admin,admin,admin,system:masters\n")
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "admin", "user": {"token": "admin"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "research"}}],
        "current-context": "test",
    }
    (root / "config").write_text(json.dumps(config))
    site.environment["KUBECONFIG"] = str(root / "config")
    site.start("etcd", "etcd", f"--data-dir={root}/etcd", "--unsafe-no-fsync")
    site.start(
        "apiserver",
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.2",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--cert-dir={root}",
        f"--token-auth-file={root}/tokens.csv",
        "--service-account-issuer=test",
        f"--service-account-key-file={root}/accounts.key",
        f"--service-account-signing-key-file={root}/accounts.key",
    )
    until(lambda: not site.run("kubectl", "create", "namespace", "research", check=False).returncode, 120, site.said)
    controllers = "--controllers=job,garbagecollector,serviceaccount"
    site.start(
        "controllers", "kube-controller-manager", f"--kubeconfig={root}/config", "--leader-elect=false", controllers
    )
    until(lambda: not site.run("kubectl", "get", "serviceaccount", "default", check=False).returncode, 120, site.said)
