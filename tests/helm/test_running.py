"""The rendered pods, as local processes around a real Ray and Redis."""

import json
import re
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shoal import admin
from shoal.services.infra.errors import ShoalError
from support.certificates import Authority
from support.charts import EXAMPLES, render
from support.models import ANSWER, TOKENS
from support.pods import LOOPBACK, LocalCluster
from support.processes import facts, listening_ips
from support.services import Caller, failure_of, tokens_of, wait_until

STREAM = {"token_ids": TOKENS[:50], "max_tokens": 1500, "ignore_eos": True}
QUICK = {"dtype": "float32", "handoff": "always", "drain_timeout_s": 600}


@pytest.fixture
def cluster(tmp_path):
    with (
        tempfile.TemporaryDirectory() as short,
        closing(LocalCluster(tmp_path, Path(short))) as own,
    ):
        yield own


def chart(model, settings, **values):
    values |= {"model": model.name, "settings": QUICK | settings}
    return render("--values", EXAMPLES["cpu"], values=values)


def caller_of(cluster, gateway, tls=None):
    grpc_port, http_port = gateway.ports["grpc"], gateway.ports["http"]
    url = f"{'https' if tls else 'http'}://{LOOPBACK}:{http_port}"
    return Caller(f"{LOOPBACK}:{grpc_port}", url, cluster.secret("admin-key"), tls)


def worker_in(pod):
    return int(Path(pod.environment["SHOAL_WORKER_PID_FILE"]).read_text())


def test_the_rendered_pods_serve_follow_their_replicas_and_outlast_the_head(
    cluster, tiny, expected
):
    manifests = chart(
        tiny,
        {"ttft_target_s": 60, "tbt_target_s": 60},
        monitoring={"alerts": True, "dashboard": True},
        loadTest={"enabled": True, "args": ["--requests=3", "--length-scale=0.05"]},
    )
    cluster.apply(manifests)
    key = cluster.secret("api-key-default")
    names = "calibration", "redis", "gateway", "head", "prefill", "decode"
    job, *pods = map(cluster.start, names)
    redis, gateway, head, prefill, decode = pods
    assert "answers flipped" in job.succeeds()
    for pod in pods:
        pod.wait_until_ready()
    service = caller_of(cluster, gateway)
    service.wait_for_workers(1, 1)

    # Each part is where the chart put it, and the chart's own clients get through.
    assert [worker["pid"] for worker in service.workers()] == [*map(worker_in, (prefill, decode))]
    scheduler = service.status()["scheduler"]
    assert psutil.Process(scheduler["pid"]) in head.processes()
    assert scheduler["index"] == f"redis://{LOOPBACK}:{redis.ports['redis']}"
    assert scheduler["index_problem"] == ""
    assert failure_of(service.generate, prompt="a")[0] == "UNAUTHENTICATED"
    assert re.search(r"recipe +balanced\n(.*\n)*transport +nixl", cluster.start("test").succeeds())
    assert "goodput" in cluster.start("load-test").succeeds().lower()
    with pytest.raises(ShoalError, match=r"decode\.replicas with Helm"):
        admin.scale(service.url, {"decode": 2}, cluster.secret("admin-key"))
    assert {ip for pod in pods for ip in listening_ips(pod.processes())} == {LOOPBACK}
    assert_that_monitoring_finds_its_series(manifests, service)

    # The kubelet rewrites a mounted Secret that has changed, and nothing restarts.
    (head.log.parent / "keys" / "api-key-default").write_text(key := "rotated")
    wait_until(lambda: service.http("/v1/models", key=key)[0] == 200)

    # A pod that comes gets a worker, and one that goes finishes its requests.
    stream = service.stream(key=key, **STREAM)
    start = list(islice(stream, 2))
    with ThreadPoolExecutor() as threads:
        deleting = threads.submit(decode.delete)
        decode = cluster.start("decode")
        answer = [*start, *stream]
        deleting.result()
    assert (len(tokens_of(answer)), answer[-1].report.retries) == (1500, 0)
    decode.wait_until_ready()
    wait_until(lambda: service.status()["scaling"]["decode"] == 1, 120)
    assert [worker["pid"] for worker in service.workers("decode")] == [worker_in(decode)]

    # The head dies. Its workers' containers end by themselves, and the gateway's does not.
    head.kill()
    wait_until(lambda: not gateway.passes("readiness"), 60, pause_s=0.5)
    assert gateway.passes("liveness")
    head.start()
    for pod in prefill, decode:
        pod.process.wait(180)
        pod.kill()
        pod.start()
    for pod in head, prefill, decode, gateway:
        pod.wait_until_ready()
    service.wait_for_workers(1, 1)
    reply = service.generate(key=key, token_ids=TOKENS, recipe="exact", **ANSWER)
    assert (reply.token_ids, reply.report.transport) == (expected(TOKENS), "nixl")
    assert cluster.start("calibration").succeeds() == "The controller has its profile\n"
    assert gateway.delete() == head.delete() == 0


def assert_that_monitoring_finds_its_series(manifests, service):
    with urllib.request.urlopen(f"{service.url}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    samples = [sample for family in families for sample in family.samples]
    [board] = manifests.one("ConfigMap", "-dashboard")["data"].values()
    queries = [target for panel in json.loads(board)["panels"] for target in panel["targets"]]
    queries += manifests.one("PrometheusRule")["spec"]["groups"][0]["rules"]
    of_the_target = {"namespace", "service", "pod"}  # Prometheus adds these
    for query in (one["expr"] for one in queries):
        uses = re.findall(r"(\w+)\{(.*?)\}", query)
        assert len(uses) == query.count("shoal_") > 0
        for name, selector in uses:
            own = [sample.labels for sample in samples if sample.name == name]
            assert own, name
            assert set(re.findall(r"by \((\w+)\)", query)) <= {*own[0], *of_the_target}
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', selector):
                found = {labels.get(label) for labels in own}
                assert label in of_the_target or set(values.split("|")) <= found


@pytest.mark.long
def test_with_autoscaling_a_new_worker_waits_for_a_pod_of_its_role(cluster, tiny, tmp_path):
    """Such a pending actor is what makes Ray's autoscaler ask KubeRay for that pod.

    This release has mutual TLS in place of keys.
    """
    authority = Authority(tmp_path / "authority")
    for name in ("server", "client"):
        cluster.add_secret(name, *authority.issue(name), authority.ca)
    secrets = {"secret": "server", "clientCaSecret": "client", "clientSecret": "client"}
    scaling = {"autoscale": True, "max_workers": 3, "ttft_target_s": 60, "tbt_target_s": 60}
    cluster.apply(chart(tiny, scaling | {"recipes": ["exact"]}, requireApiKey=False, tls=secrets))
    gateway, head, decode, spare = map(cluster.start, ["gateway", "head", "decode", "decode"])
    gateway.wait_until_ready()
    service = caller_of(cluster, gateway, authority.client())
    service.wait_for_workers(0, 1)
    assert "completion_tokens" in cluster.start("test").succeeds()
    with pytest.raises(ShoalError, match="and 3 in all"):
        admin.scale(service.url, {"decode": 3}, service.admin_key, service.tls)
    wanted = admin.scale(service.url, {"decode": 2}, service.admin_key, service.tls)
    assert (wanted["prefill"], wanted["decode"], wanted["autoscale"]) == (1, 2, True)
    for pod in decode, spare:
        pod.wait_until_ready()
    service.wait_for_workers(0, 2)

    # Ray's own processes do not outlive a controller, nor a controller them.
    names = facts(head.processes(), psutil.Process.name)
    [store] = [process for process, name in names.items() if name == "gcs_server"]
    store.kill()
    assert head.process.wait(120) == 1
