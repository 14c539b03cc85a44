"""Helm against a real API server."""

import json

import pytest

from support.charts import CHART, EXAMPLES, IMAGE, Manifests, render
from support.kubernetes import api_server

KINDS = (
    "rayclusters,deployments,jobs,services,configmaps,secrets,pvc,pdb,networkpolicies,ingresses,"
    "servicemonitors,prometheusrules,httproutes,grpcroutes"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


def admission(cluster, namespace, manifests):
    """Pod security is enforced on pods alone, so this makes them as their controllers would."""
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "spec": pod["spec"]}
        | {"metadata": pod["metadata"] | {"name": name}}
        for name, pod in manifests.pods().items()
    ]
    return cluster.create(pods, "-n", namespace, "--dry-run=server", check=False)


def replicas(cluster, namespace):
    [ray] = cluster.get(namespace, "rayclusters")
    return [group["replicas"] for group in ray["spec"]["workerGroupSpecs"]]


def secrets(cluster, namespace):
    [own] = [one for one in cluster.get(namespace, "secrets") if one["type"] == "Opaque"]
    return own["data"]


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_installs_upgrades_rolls_back_and_uninstalls(cluster, example):
    cluster.add_namespace(example)
    release = "shoal", CHART, "-n", example, IMAGE, "--values", EXAMPLES[example]

    def state():
        jobs = [job["metadata"]["name"] for job in cluster.get(example, "jobs")]
        return cluster.get(example, "rayclusters")[0]["spec"], jobs, secrets(cluster, example)

    assert cluster.helm("install", *release).stderr == ""
    ray, jobs, keys = installed = state()
    admitted = admission(cluster, example, render("--values", EXAMPLES[example]))
    assert (admitted.returncode, admitted.stderr) == (0, "")

    changes = "--set=image.tag=next,loadTest.enabled=true", "--set-json=settings.tenants.new={}"
    assert cluster.helm("upgrade", *release, *changes).stderr == ""
    new_ray, new_jobs, new_keys = state()
    assert ":next" in json.dumps(new_ray)
    assert ":next" not in json.dumps(ray)
    assert len(set(new_jobs) - set(jobs)) == 2
    assert new_keys == keys | {"api-key-new": new_keys["api-key-new"]}
    assert len(set(new_keys.values())) == len(new_keys)

    cluster.helm("rollback", "shoal", "-n", example)
    assert state() == installed
    cluster.helm("uninstall", "shoal", "-n", example)
    assert cluster.get(example, KINDS) == []


def test_the_restricted_level_is_enforced(cluster):
    cluster.add_namespace("strict")
    as_root = render("--set=model=m,podSecurityContext.runAsUser=0")
    assert admission(cluster, "strict", as_root).stderr.count("is forbidden") == len(as_root.pods())


def test_an_upgrade_leaves_the_replicas_where_the_autoscaler_put_them(cluster):
    cluster.add_namespace("scaled")
    release = "shoal", CHART, "-n", "scaled", IMAGE, "--values", EXAMPLES["rdma"]
    cluster.helm("install", *release)
    group = "/spec/workerGroupSpecs/1"
    patch = [
        {"op": "replace", "path": f"{group}/replicas", "value": 13},
        {"op": "replace", "path": f"{group}/scaleStrategy", "value": {"workersToDelete": ["a"]}},
    ]
    cluster.kubectl(
        "patch", "raycluster/shoal", "-n=scaled", "--type=json", "-p", json.dumps(patch)
    )
    cluster.helm("upgrade", *release, "--set=gateway.replicas=5")
    assert replicas(cluster, "scaled") == [6, 13]
    # The autoscaler now owns the groups, so Helm has to be told to take them back.
    cluster.helm("upgrade", *release, "--set=settings.max_decode=12", "--force-conflicts")
    assert replicas(cluster, "scaled") == [6, 12]


def test_releases_of_any_name_with_every_option_fit_side_by_side(cluster):
    cluster.add_namespace("both")
    values = {
        "model": "some/model",
        "image": {"pullSecrets": ["registry"]},
        "runtimeClassName": "nvidia",
        "head": {"resources": {"requests": {"cpu": 0.5}, "limits": {"memory": 16_000_000_000}}},
        "hubToken": {"value": "token"},
        "calibration": {"textConfigMap": "text", "priorityClassName": "system-cluster-critical"},
        "loadTest": {"enabled": True, "traceConfigMap": "trace"},
        "route": {"enabled": True, "parentRefs": [{"name": "a"}], "host": "a.b", "grpcHost": "c.d"},
        "networkPolicy": {"gatewayFrom": [{"namespaceSelector": {"matchLabels": {"a": "b"}}}]},
        "monitoring": {"serviceMonitor": True, "alerts": True, "labels": {"release": "a"}},
    }
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    cluster.create([runtime | {"metadata": {"name": "nvidia"}}])
    for name in "7", f"1.{'long' * 12}-a", f"1.{'long' * 12}-b":
        flags = "-n=both", IMAGE, "--values=-"
        assert cluster.helm("install", name, CHART, *flags, text=json.dumps(values)).stderr == ""
    manifests = Manifests(cluster.helm("get", "manifest", name, "-n=both").stdout)
    assert admission(cluster, "both", manifests).stderr == ""
    assert len(cluster.get("both", "rayclusters,httproutes,grpcroutes")) == 9
