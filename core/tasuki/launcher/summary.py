"""What `serve` prints once it is ready."""

import json
import shlex
from typing import Any

from rich.table import Table

from tasuki.sizes import format_size
from tasuki.terminal import plain_console


def print_summary(url: str, grpc_address: str, status: dict[str, Any], keyed: bool) -> None:
    console = plain_console()
    model = status["models"][0]
    facts = Table.grid(padding=(0, 2))
    for label, value in (
        ("http", url),
        ("grpc", grpc_address),
        *((worker["role"], _describe_worker(worker)) for worker in status["workers"]),
        ("kernels", "; ".join(sorted({worker["kernels"] for worker in status["workers"]}))),
        ("transport", _describe_transports(status["workers"])),
        ("redis", status["redis"] or "none, so requests are routed by load alone"),
        ("context", f"{model['max_model_len']:,} tokens"),
        ("sampling", ", ".join(f"{name} {x:g}" for name, x in model["sampling_defaults"].items())),
    ):
        facts.add_row(f"  {label}", value)
    console.print(f"\ntasuki is ready, serving {model['id']}\n", style="bold", soft_wrap=True)
    console.print(facts)
    console.print(f"\n{_curl_line(url, model['chat'], keyed)}\n", soft_wrap=True)


def _describe_worker(worker: dict[str, Any]) -> str:
    pages = worker["pages_total"]
    size, tokens = format_size(pages * worker["page_bytes"]), pages * worker["page_size"]
    ranks = ", ".join(f"pid {rank['pid']} on {rank['device']}" for rank in worker["ranks"])
    return f"{ranks}, KV cache of {size} ({tokens:,} tokens)"


def _describe_transports(workers: list[dict[str, Any]]) -> str:
    links = [link for worker in workers for link in worker["links"]]
    kinds = {f"{link['transport'] or 'none'} ({link['reason']})" for link in links}
    return "; ".join(sorted(kinds)) or "none (decode workers compute their own prompts)"


def _curl_line(url: str, chat: bool, keyed: bool) -> str:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    route, body = "completions", dict[str, Any](prompt=[1, 2, 3], max_tokens=64)
    if chat:
        question = {"role": "user", "content": "Why do relay runners hand on a sash?"}
        route, body = "chat/completions", {"messages": [question], "max_tokens": 128}
    header, data = "Content-Type: application/json", json.dumps(body | {"stream": True})
    line = shlex.join(["curl", "-N", f"{url}/v1/{route}", "-H", header, "-d", data])
    return line + (' -H "Authorization: Bearer ${TASUKI_API_KEY%% *}"' if keyed else "")
