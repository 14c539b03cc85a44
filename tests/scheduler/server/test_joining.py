"""Who may join a service, and who may call its processes."""

import grpc
import pytest

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, UnauthenticatedError
from shoal.services.infra.network import Network
from support.models import SHALLOW
from support.services import LocalService


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"block_size": 32}, "block_size: a prefill worker has 32, and the service has 16"),
        ({"dtype": "bfloat16"}, "dtype: a prefill worker has bfloat16"),
        ({"profile_digest": SHALLOW.digest()}, "profile: a prefill worker has"),
        ({"fingerprint": "0" * 64}, "a prefill worker found other weights"),
        ({"network": Network(b"another secret", 10)}, "the cluster secret is missing or wrong"),
    ],
)
def test_a_mismatched_worker_is_refused_before_it_is_ready(tiny, changes, cause):
    with LocalService(tiny, prefill=0) as service:
        with pytest.raises(ShoalError, match=cause):
            service.add("prefill", **changes)
        assert [worker["role"] for worker in service.workers()] == ["decode"]


def test_every_internal_call_needs_the_cluster_secret(tiny):
    with LocalService(tiny) as service:
        prefill, decode = (worker["address"] for worker in service.workers())
        hosts = {"Scheduler": service.scheduler, "Decode": decode}
        for name, described in pb.DESCRIPTOR.services_by_name.items():
            for method in described.methods:
                with grpc.insecure_channel(hosts.get(name, prefill)) as channel:
                    call = getattr(getattr(stubs, f"{name}Stub")(channel), method.name)
                    message = getattr(pb, method.input_type.name)()
                    with pytest.raises(UnauthenticatedError), rpc.calling("a server"):
                        list(call(iter([message]) if method.client_streaming else message, 10))


def test_eight_workers_each_take_a_port_of_their_own_and_all_pair(tiny):
    with LocalService(tiny, prefill=4, decode=4) as service:
        status = service.status()
    assert len({worker["address"] for worker in status["workers"]}) == 8
    assert len({(link["prefill"], link["decode"]) for link in status["links"]}) == 16


@pytest.mark.parametrize(("timeout_s", "beat_s"), [(2, 0.2), (10, 1), (3600, 1)])
def test_a_long_timeout_does_not_slow_the_heartbeats(timeout_s, beat_s):
    assert Network(b"secret", timeout_s).heartbeat_s == beat_s
