"""What a bug report needs, and the secrets that it must not have."""

import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tasuki import host
from tasuki.doctor.messages import Setup
from tasuki.settings import ClusterOptions

HIDDEN = "[hidden]"
# Named one by one: any other variable may be a secret.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
    "HF_HUB_OFFLINE",
    "UCX_TLS",
    "UCX_NET_DEVICES",
)
SECRET_VARIABLES = "TASUKI_API_KEY", "HF_TOKEN"
OTHER_PACKAGES = "triton", "cuda-bindings", "nixl", "flash-attn", "flash-attn-3", "flash-attn-4"


def circumstances(setup: Setup) -> dict[str, Any]:
    cluster = setup.cluster
    given = {"redis": cluster.redis, "secret": cluster.secret, "tls": cluster.tls}
    return {
        "versions": _versions(),
        "machine": {
            "system": platform.platform(),
            "processor": _processor(),
            "usable_cores": host.usable_cores(),
            "available_memory": host.available_memory(),
        },
        "environment": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "options": {
            "model": setup.model,
            "workers": setup.wishes,
            "engine": setup.engine,
            "cluster": {name: bool(value) for name, value in given.items()},
        },
    }


def censor(cluster: ClusterOptions) -> Callable[[str], str]:
    """Libraries and servers quote what they were given in their errors."""
    passwords = re.findall(r"//[^:]*:(.+)@|[?&]\w*password=([^&]+)", cluster.redis or "")
    secrets = {cluster.secret, *(x for found in passwords for x in found)}
    secrets |= {word for name in SECRET_VARIABLES for word in os.environ.get(name, "").split()}
    secrets |= set(map(unquote, secrets))
    words = [rf"(?<!\w){re.escape(x)}(?!\w)" for x in sorted(secrets, key=len, reverse=True) if x]
    pattern = re.compile("|".join([r"(?<=://)[^/\s]+(?=@)", *words]))
    return lambda text: pattern.sub(HIDDEN, text)


def _versions() -> dict[str, str]:
    needed = (each for each in metadata.requires("tasuki") or () if "extra ==" not in each)
    versions = {"python": platform.python_version()}
    for name in ("tasuki", *(re.split(r"[^\w.-]", each)[0] for each in needed), *OTHER_PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _processor() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()
