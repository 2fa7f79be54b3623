"""Gateway processes that share their two ports."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from tasuki import addresses
from tasuki.launcher.supervisor import Supervised
from tasuki.settings import ClusterOptions, GatewayOptions, GatewaySettings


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
    """Both are chosen here, so that a gateway which is restarted comes back on them.

    Gateways accept from one HTTP socket, so the others take the share of one that is down. gRPC
    must open its own, and the kernel deals connections among those.
    """

    front: Front
    http: socket.socket
    grpc_address: str

    @staticmethod
    def open(front: Front) -> "Ports":
        http = addresses.bind(front.host, front.port, "--port")
        with addresses.bind(front.host, front.grpc_port, "--grpc-port") as probe:
            return Ports(front, http, addresses.join(front.host, probe.getsockname()[1]))

    def settings(self, cluster: ClusterOptions, workers: int) -> GatewaySettings:
        shared = self.front.gateways > 1
        return GatewaySettings(
            self.http.fileno(), self.grpc_address, shared, workers, self.front.options, cluster
        )

    def gateways(
        self, settings: GatewaySettings, on_change: Callable[[], None]
    ) -> list[Supervised]:
        files = (self.http.fileno(),)
        return [
            Supervised(f"gateway-{number}", "tasuki_gateway", lambda: settings, on_change, files)
            for number in range(self.front.gateways)
        ]
