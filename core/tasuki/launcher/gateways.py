"""Gateway processes that share their ports."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tasuki import addresses
from tasuki.launcher.supervisor import Supervised, supervise
from tasuki.settings import ClusterOptions, EngineOptions, GatewayOptions, GatewaySettings


@dataclass(frozen=True)
class Front:
    """The operator's choices."""

    host: str
    port: int
    grpc_port: int
    gateways: int
    options: GatewayOptions


@dataclass(frozen=True)
class Ports:
    """They are chosen here, so that a gateway which is restarted comes back on them.

    Gateways accept from one HTTP socket, so the others take the share of one that is down. gRPC
    must open its own, and the kernel deals connections among those.
    """

    front: Front
    http: socket.socket
    grpc_address: str
    metrics: socket.socket | None

    @staticmethod
    def open(front: Front, cluster: ClusterOptions) -> "Ports":
        http, metrics = addresses.bind(front.host, front.port, "--port"), None
        if cluster.metrics_port:
            metrics = addresses.bind(front.host, cluster.metrics_port, "--metrics-port")
        with addresses.bind(front.host, front.grpc_port, "--grpc-port") as probe:
            return Ports(front, http, addresses.join(front.host, probe.getsockname()[1]), metrics)

    def settings(self, cluster: ClusterOptions, workers: int) -> GatewaySettings:
        count, name = self.front.gateways, f"unix-abstract:tasuki-{secrets.token_hex(8)}"
        return GatewaySettings(
            http_socket=self.http.fileno(),
            grpc_address=self.grpc_address,
            metrics_socket=self.metrics.fileno() if self.metrics else None,
            gateways=tuple(f"{name}-{number}" for number in range(count)) if count > 1 else (),
            workers=workers,
            options=self.front.options,
            cluster=cluster,
        )

    def gateways(
        self, settings: GatewaySettings, on_change: Callable[[], None]
    ) -> list[Supervised]:
        files = tuple(each.fileno() for each in (self.http, self.metrics) if each)
        own = (partial(replace, settings, number=x) for x in range(self.front.gateways))
        return [
            Supervised(f"gateway-{number}", "tasuki_gateway", each, on_change, files)
            for number, each in enumerate(own)
        ]


def launch_gateways(ports: Ports, cluster: ClusterOptions) -> None:
    gateways = ports.gateways(ports.settings(cluster, workers=0), on_change=lambda: None)
    asyncio.run(supervise(ports.http, gateways, [], None, EngineOptions.watchdog_timeout))
