"""API keys, tenants, the cluster secret and TLS."""

import os
import socket
import ssl
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tasuki.settings import ClusterOptions, GatewayOptions
from tasuki.wire.v1 import generation_pb2 as pb
from tasuki.wire.v1 import worker_pb2
from tasuki.wire.v1.generation_pb2_grpc import GenerationStub
from tasuki_gateway.gateway import Gateway
from tasuki_gateway.http import page
from tasuki_gateway.http.app import make_app
from tests.support.certificates import write_certificates
from tests.support.cluster import Cluster
from tests.support.server import Client, Server, refusal, wait_for

KEYS = "--api-key", "key-of-a", "--api-key", "key-of-b"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def tls(certificates):
    return ssl.create_default_context(cafile=certificates[2])


@pytest.fixture(scope="module")
def locked(scripted_folder, certificates, tls):
    """With keys, and with TLS on every port."""
    certificate, key, authority = certificates
    public = "--ssl-certfile", certificate, "--ssl-keyfile", key
    internal = (
        "--cluster-certfile",
        certificate,
        "--cluster-keyfile",
        key,
        "--cluster-ca",
        authority,
    )
    options = *KEYS, *public, *internal, "--split", "always", "--transport", "grpc"
    with Server(scripted_folder, *options, key="key-of-a", tls=tls) as server:
        yield server


def secure_channel(address, authority):
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(Path(authority).read_bytes()))


def status_of(channel, method, metadata=()):
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=10)
    with pytest.raises(grpc.RpcError):
        list(call)
    return call.code()


def methods(*services):
    return [
        f"/{service.full_name}/{method.name}" for service in services for method in service.methods
    ]


def test_every_route_but_health_and_the_pages_files_needs_a_key(locked, tls):
    app = make_app(Gateway(ClusterOptions(), GatewayOptions()), GatewayOptions(), collect=None)
    paths = [route.path.replace("{name:path}", "x") for route in app.routes]
    files = {f"/page/{file.name}": file.read_text() for file in page.FOLDER.glob("[!.]*")}
    files["/"] = files.pop("/page/index.html")
    public = {"/health", *files}
    assert public < {*paths} and len({*paths} - public) > 5
    near_misses = "/health/", "/health/../status", "//status", "/page/", "/page/../status"
    for key in (None, "key-of", "key-of-aa", "é"):
        stranger = Client(locked.url, None, tls)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        for path in (*paths, *near_misses, "/page/__init__.py"):
            for body in (None, {}):
                status, _, text = stranger.call(path, body, headers)
                kind = "authentication_error" if "messages" in path else "invalid_api_key"
                assert (status == 401 and kind in text) == (path not in public)
    assert {path: stranger.call(path)[2] for path in files} == files
    assert Client(locked.url, None, tls).call("/status", None, {"X-Api-Key": "key-of-b"})[0] == 200
    assert "key-of" not in locked.log + locked.summary


def test_every_grpc_method_but_health_needs_a_key(locked, certificates):
    guarded = methods(*pb.DESCRIPTOR.services_by_name.values())
    guarded.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    with secure_channel(locked.grpc_address, certificates[2]) as channel:
        for metadata in ((), (("authorization", "Bearer guess"),)):
            codes = {status_of(channel, method, metadata) for method in guarded}
            assert codes == {grpc.StatusCode.UNAUTHENTICATED}
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
        key = (("authorization", "Bearer key-of-b"),)
        assert (
            GenerationStub(channel).Generate(pb.GenerateRequest(prompt="W"), metadata=key).text
            == "XYZ"
        )


def test_each_key_has_a_cache_of_its_own(locked, tls):
    def cached(key):
        answer = Client(locked.url, key, tls).complete("private " * 10 + "W", user="a")
        assert answer["timings"]["transport"] == "grpc"
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(f"key-of-{name}") for name in "aabb"] == [0, 80, 0, 80]


def test_a_worker_under_tls_needs_a_certificate_from_its_caller(locked, certificates):
    address = locked.logged(event="ready")[0]["address"]
    for channel in (grpc.insecure_channel(address), secure_channel(address, certificates[2])):
        with channel:
            assert (
                status_of(channel, "/tasuki.wire.v1.Worker/Attach") == grpc.StatusCode.UNAVAILABLE
            )


def test_a_worker_needs_the_secret_for_every_method_and_shrugs_off_junk(scripted_folder):
    with Cluster() as cluster:
        workers = [cluster.worker(role, scripted_folder) for role in ("prefill", "decode")]
        outsider = cluster.gateway("--cluster-secret", "another")
        every = methods(*worker_pb2.DESCRIPTOR.services_by_name.values())
        for worker in workers:
            host, port = worker.address.split(":")
            with socket.create_connection((host, int(port))) as junk:
                junk.sendall(bytes(range(256)) * 10)
            with grpc.insecure_channel(worker.address) as channel:
                assert {status_of(channel, each) for each in every} == {
                    grpc.StatusCode.UNAUTHENTICATED
                }
        (gateway := cluster.gateway()).sees(*workers)
        assert gateway.text("W") == "XYZ"
        assert (
            wait_for(lambda: outsider.logged(event="registration ignored"))
            and not outsider.workers()
        )


def test_by_default_nothing_listens_beyond_loopback(smol):
    processes = [psutil.Process(smol.process.pid), *smol.children()]
    listening = [c for each in processes for c in each.net_connections() if c.status == "LISTEN"]
    assert len(listening) >= 5
    assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve --host 0.0.0.0", "give an --api-key, or say --allow-unauthenticated"),
        ("gateway --redis redis://127.0.0.1:1 --host :: --cluster-secret s", "give an --api-key"),
        ("gateway --redis redis://127.0.0.1:1 --host 0.0.0.0 --api-key k", "--cluster-secret"),
        ("decode --redis redis://127.0.0.1:1 --host 0.0.0.0", "--cluster-secret"),
        ("serve --api-key=", "an --api-key is empty"),
        ("serve --ssl-certfile README.md", "must be given together"),
        ("serve --ssl-certfile README.md --ssl-keyfile README.md", "must be PEM files"),
    ],
)
def test_an_unsafe_start_is_refused(command, cause):
    assert cause in refusal(command=command.split())


def test_a_key_that_failed_to_arrive_does_not_open_the_server():
    assert "empty" in refusal(env=os.environ | {"TASUKI_API_KEY": " "})
