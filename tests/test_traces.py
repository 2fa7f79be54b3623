"""What the exporter of spans may log."""

import socket
import subprocess
import sys

PROGRAM = """
import sys
from tasuki.logs import configure_logs
from tasuki.monitoring import traces

configure_logs()
traces.FLUSH_S = 1.5  # time for one retry, before which the cause is logged
flush = traces.export_traces(sys.argv[1], "test")
traces.end_span(traces.begin_span("work", ""))
flush()
"""


def test_a_failed_export_is_logged_without_the_endpoints_secrets():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://me:hush@127.0.0.1:{deaf.getsockname()[1]}/v1/traces?key=hush|hush"
        ended = subprocess.run([sys.executable, "-c", PROGRAM, endpoint], capture_output=True)
    assert b"/v1/traces?***" in ended.stderr and b"hush" not in ended.stderr
