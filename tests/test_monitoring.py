"""Metrics, probes and traces."""

import json
import os
import signal
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tasuki.wire.v1.generation_pb2 import GenerateRequest
from tasuki.wire.v1.generation_pb2_grpc import GenerationStub
from tasuki_gateway.latency import Latency, percentiles
from tasuki_gateway.metrics import Metrics, ModelMetrics
from tests.support.cluster import Cluster, Gateway, free_port, patched
from tests.support.server import Client, Server, refusal, wait_for

KEY, PROMPT = "a-key", "a private prompt " * 6
ENDLESS = {"prompt": "W", "max_tokens": 10**6, "ignore_eos": True, "stream": True}


class Scrape:
    def __init__(self, client):
        status, headers, self.text = client.call("/metrics")
        assert (status, headers["content-type"].split(";")[0]) == (200, "text/plain")
        families = list(text_string_to_metric_families(self.text))
        assert max(Counter(family.name for family in families).values()) == 1
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        wanted = labels.items()
        found = [
            x for x in self.samples if x.name == f"tasuki_{name}" and wanted <= x.labels.items()
        ]
        assert found, name
        return sum(sample.value for sample in found)


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.exports.append(ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.exports = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def watched(tiny, collector):
    """Two gateways, so that no one process has the whole count."""
    port, traces = free_port(), f"http://127.0.0.1:{collector.server_port}/v1/traces"
    options = "--gateways", 2, "--split", "always", "--api-key", KEY, "--metrics-port", port
    environment = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    with Server(
        tiny("llama"), *options, "--otlp-traces-endpoint", traces, key=KEY, env=environment
    ) as server:
        server.keyless = Client(f"http://127.0.0.1:{port}", key=None)
        yield server


def test_one_scrape_counts_the_work_of_every_process(watched):
    before = Scrape(watched)
    answers = [watched.complete(PROMPT, max_tokens=5, ignore_eos=True) for _ in range(12)]
    watched.settle()
    after = Scrape(watched.keyless)

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    processes = {sample.labels["process"] for sample in after.samples}
    assert processes == {"gateway-0", "gateway-1", "decode-0", "prefill-0"}
    assert rise("answers_total", finish="length") == rise("first_token_seconds_count") == 12
    assert (rise("completion_tokens_total"), rise("token_gap_seconds_count")) == (60, 48)
    usages = [answer["usage"] for answer in answers]
    asked = sum(usage["prompt_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert (rise("prompt_tokens_total"), rise("cached_tokens_total")) == (asked, cached) and cached
    assert rise("computed_tokens_total", role="prefill") == asked - cached
    for stage in ("queue", "prefill", "transfer"):
        reported = sum(answer["timings"][f"{stage}_ms"] for answer in answers) / 1000
        assert rise("stage_seconds_sum", stage=stage) == pytest.approx(reported)
    workers = watched.workers()
    pulled = sum(x["links"][0]["pages_pulled"] * x["page_bytes"] for x in workers)
    assert after("transfer_bytes_total", transport="shm") == pulled > 0
    assert after("transfer_seconds_total") > 0 and after("step_seconds_total") > 0
    assert after("kv_pages") == sum(worker["pages_total"] for worker in workers)
    assert (after("links", transport="shm"), after("kv_usage_ratio")) == (2, 0)
    assert KEY not in after.text and "private" not in after.text


def test_refusals_are_counted_by_cause_on_both_fronts(watched):
    before = Scrape(watched)
    assert Client(watched.url, key="wrong").call("/metrics")[0] == 401
    for body in ({"prompt": 5}, {"prompt": "W", "model": "x"}, {"prompt": [1] * 50_000}):
        watched.call("/v1/completions", body)
    with grpc.insecure_channel(watched.grpc_address) as channel:
        for metadata in ((), (("x-api-key", KEY),)):
            with pytest.raises(grpc.RpcError):
                GenerationStub(channel).Generate(GenerateRequest(), metadata=metadata)
    after = Scrape(watched)
    causes = "invalid_api_key", "invalid_request", "model_not_found", "context_length_exceeded"
    rises = [after("refusals_total", cause=x) - before("refusals_total", cause=x) for x in causes]
    assert rises == [2, 2, 1, 1]


def test_a_request_is_one_trace_through_three_services(watched, collector):
    trace, parent = "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01"}
    _, reply, _ = watched.call(
        "/v1/completions", {"prompt": PROMPT + "!", "max_tokens": 2}, headers
    )

    def spans():
        return {
            span.name: (span, str(part.resource))
            for export in collector.exports
            for part in export.resource_spans
            for scope in part.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace
        }

    chain = {
        "POST /v1/completions": "gateway",
        "decode": "decode",
        "handoff": "decode",
        "prefill": "prefill",
    }
    wait_for(lambda: spans().keys() >= chain.keys())
    for name, service in chain.items():
        span, resource = spans()[name]
        assert span.parent_span_id.hex() == parent and f"tasuki-{service}" in resource
        parent = span.span_id.hex()
    everything = str(spans())
    assert reply["x-request-id"] in everything
    assert "private" not in everything and KEY not in everything
    assert watched.call("/v1/completions", {"prompt": "W"}, {"traceparent": "junk"})[0] == 200


def span_of(collector, request):
    def found():
        scopes = (s for x in collector.exports for p in x.resource_spans for s in p.scope_spans)
        spans = (span for scope in scopes for span in scope.spans)
        return [span for span in spans if request in str(span) and not span.parent_span_id]

    (span,) = wait_for(found)
    return span, {each.key: each.value.string_value for each in span.attributes}


def test_only_the_client_is_shown_what_a_refusal_quotes(watched, collector):
    status, headers, text = watched.call(
        "/v1/completions", {"prompt": "W", "guided_regex": "(private"}
    )
    assert status == 400 and "private" in text
    span, facts = span_of(collector, headers["x-request-id"])
    assert (facts["tasuki.cause"], facts["tasuki.param"]) == ("invalid_request", "guided_regex")
    assert span.status.message == "invalid_request" and "tasuki.why" not in facts
    assert watched.logged(event="refused", why="guided_regex: cannot be followed")
    assert "private" not in str(span) + watched.log


# A gateway that raises in each stage, for a request that has the stage's name as its stop string.
FAULTY = """
from tasuki.cli import main
from tasuki_gateway.apis import completions, generation
from tasuki_gateway.prompts import Prompter
from tasuki_gateway.text.writer import TextWriter

def spoil(owner, name, applies):
    sound = getattr(owner, name)
    def spoilt(*given, **named):
        if applies(*given):
            raise KeyError("pri" + "vate")
        return sound(*given, **named)
    setattr(owner, name, spoilt)

spoil(Prompter, "tokenize", lambda _, ask: "reading" in ask.options.stops)
spoil(TextWriter, "write", lambda writer, _: "writing" in writer._stops)
spoil(completions.CompletionReplies, "__init__", lambda *given: "opening" in given[2].options.stops)
spoil(completions.CompletionReplies, "_content", lambda _, __, said, ___: "Z" in said.text)
spoil(generation, "_response", lambda _, __, said: "Z" in said.text)
main()
"""


def test_a_fault_of_our_own_is_an_internal_error_of_that_request_alone(scripted_folder, collector):
    traces = f"http://127.0.0.1:{collector.server_port}/v1/traces"
    environment = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "50"}

    def over_http(route, **fields):
        status, headers, text = gateway.call(route, fields)
        last = json.loads(text.split("data: ")[-1])
        assert last["error"]["message"] == "internal error" and (status == 500 or fields["stream"])
        return headers["x-request-id"]

    def over_grpc(method, **fields):
        with grpc.insecure_channel(gateway.grpc_address) as channel:
            call = channel.unary_stream(f"/tasuki.wire.v1.Generation/{method}")
            replies = call(GenerateRequest(**fields).SerializeToString())
            with pytest.raises(grpc.RpcError):
                list(replies)
        assert (replies.code(), replies.details()) == (grpc.StatusCode.INTERNAL, "internal error")
        return dict(replies.trailing_metadata())["x-request-id"]

    with Cluster() as cluster:
        worker = cluster.worker("decode", scripted_folder)
        options = *cluster.options, "--otlp-traces-endpoint", traces
        gateway = Gateway(*options, program=[sys.executable, "-c", FAULTY], env=environment)
        try:
            gateway.sees(worker)
            healthy = gateway.openai.completions.create(
                model="", prompt="0", max_tokens=1000, temperature=0, stream=True
            )
            failed = [over_http("/tokenize", prompt="A", stop="reading")]
            failed.append(over_grpc("Tokenize", prompt="A", stop=["reading"]))
            for stage in ("reading", "opening", "writing", "replying"):
                fields = {"prompt": "Y", "stop": [stage], "max_tokens": 1}
                failed += [over_http("/v1/completions", **fields, stream=x) for x in (False, True)]
                if stage != "opening":
                    failed += [over_grpc(x, **fields) for x in ("Generate", "GenerateStream")]
            assert "".join(chunk.choices[0].text for chunk in healthy) == "1234567890" * 100
            found = Scrape(gateway)
            assert found("refusals_total", cause="internal") == 6
            assert found("errors_total", cause="internal") == 10
            assert found("answers_total", finish="cancelled") == found("open_requests") == 0
            for request in failed:
                (logged,) = gateway.logged(event="internal error", request=request)
                assert logged["exception"].endswith("KeyError")
                assert "private" not in str(span_of(collector, request))
            assert "private" not in gateway.log
        finally:
            gateway.openai.close()
            gateway.stop()


def test_the_live_latencies_are_of_the_whole_minute_however_busy():
    busy, quiet = Latency(), Latency()
    for tick in range(100_000):  # 100 s, of which 40 to 42 are slow and those before slower
        busy.add(tick / 1000, 9 if tick < 40_000 else 0.5 if tick < 42_000 else 0.02)
    found = percentiles([busy, quiet], now=99.5)
    assert found["count"] == pytest.approx(60_000, abs=1000)
    assert 20 <= found["p50"] <= 20.4 and 500 <= found["p99"] <= 510
    assert percentiles([busy], now=103)["p99"] == found["p50"]
    assert percentiles([busy], now=161) == percentiles([], now=0)
    assert percentiles([], now=0) == {"p50": None, "p99": None, "count": 0}


def test_a_histograms_buckets_count_all_that_is_no_greater():
    every = Metrics()
    for seconds in (0, 0.001, 0.00101, 10**6):
        ModelMetrics(every, "m").next_token(1, seconds)
    (gaps,) = (each for each in every.collect() if each.name == "tasuki_token_gap_seconds")
    counts = {sample.labels.get("le"): sample.value for sample in gaps.samples}
    assert [counts[top] for top in ("0.001", "0.0015", "196.608", "+Inf")] == [2, 3, 3, 4]


def test_status_has_recent_latencies_and_each_workers_last_progress(scripted):
    answer = scripted.complete("W", max_tokens=4, ignore_eos=True)
    status = scripted.json("/status")
    first, gap = status["latency"]["first_token_ms"], status["latency"]["token_gap_ms"]
    assert answer["timings"]["ttft_ms"] > 0 and 0 < first["p50"] <= first["p99"]
    assert gap["count"] >= 3 and 0 <= gap["p50"] <= gap["p99"]
    assert all(0 <= worker["last_step_s"] < 60 for worker in status["workers"])


def test_a_cluster_shows_its_faults(tiny):
    with Cluster() as cluster:
        ports = [free_port() for _ in range(3)]
        own, *probes = (Client(f"http://127.0.0.1:{port}", key=None) for port in ports)
        gateway = cluster.gateway("--metrics-port", ports[0])
        assert (own.call("/live")[0], own.call("/health")[0]) == (200, 503)
        slow = patched("time.sleep(0.02 * len(plan))")
        workers = [
            cluster.worker("decode", tiny("llama"), "--metrics-port", port, program=slow)
            for port in ports[1:]
        ]
        gateway.sees(*workers)
        assert {client.call("/health")[0] for client in (own, *probes)} == {200}
        assert {sample.labels["process"] for sample in Scrape(own).samples} == {"gateway-0"}

        with gateway.send_only("/v1/completions", ENDLESS):
            busy = wait_for(lambda: [x for x in probes if Scrape(x)("kv_usage_ratio")])[0]
            assert Scrape(busy)("running_requests") == Scrape(own)("open_requests") == 1
            victim, (other,) = workers[probes.index(busy)], set(probes) - {busy}
            victim.process.terminate()
            wait_for(lambda: busy.call("/health")[0] == 503)
            assert busy.call("/live")[0] == 200
            wait_for(lambda: any(each["draining"] for each in gateway.workers()))
            victim.process.send_signal(signal.SIGSTOP)
            assert gateway.json("/status")["silent_workers"] == [victim.id]
            victim.process.kill()
            wait_for(lambda: Scrape(other)("running_requests"))
        wait_for(lambda: not Scrape(other)("kv_usage_ratio"))
        cluster.redis.stop()
        wait_for(lambda: not Scrape(own)("redis_up"))
        found = Scrape(own)
        assert found("migrations_total", cause="drained") == found("workers", role="decode") == 1
        assert found("answers_total", finish="cancelled") == found("answers_total") == 1


def test_a_bad_port_or_endpoint_is_one_line(watched, tiny):
    busy = watched.url.rpartition(":")[2]
    assert "--metrics-port" in refusal(tiny("llama"), "--metrics-port", busy)
    assert "http://" in refusal(tiny("llama"), "--otlp-traces-endpoint", "localhost:4317")
