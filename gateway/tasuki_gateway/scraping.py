"""A gateway's `/metrics`: its own, and those of the processes that were started with it."""

from collections import Counter

from prometheus_client import PROCESS_COLLECTOR

from tasuki.monitoring.exposition import reading, render
from tasuki.monitoring.sharing import with_others
from tasuki.settings import GatewaySettings, Registration, Role
from tasuki_gateway.gateway import Gateway


class Scraping:
    def __init__(self, gateway: Gateway, settings: GatewaySettings) -> None:
        self._gateway = gateway
        self._settings = settings
        self.workers: list[Registration] = []  # the launcher's own

    async def everything(self) -> str:
        settings = self._settings
        siblings = [x for number, x in enumerate(settings.gateways) if number != settings.number]
        others = siblings + [worker.address for worker in self.workers]
        return await with_others(await self.own(), others, settings.cluster)

    async def own(self) -> str:
        gateway, fleet = self._gateway, self._gateway.fleet
        workers: Counter[tuple[str, ...]] = Counter()
        for name, team in fleet.teams.items():
            workers.update({(name, role): 0 for role in Role})
            workers.update((name, member.identity.role) for member in team.members.values())
        redis = {(): not gateway.directory.problem} if gateway.directory else {}
        families = [
            *gateway.metrics.collect(),
            reading(
                "open_requests", "Choices that are admitted and not ended.", {(): gateway.open}
            ),
            reading("workers", "Workers that are connected.", workers, "model", "role"),
            reading("refused_workers", "Listed, but not in use.", {(): len(fleet.refused)}),
            reading("redis_up", "Whether Redis answers.", redis),
            *PROCESS_COLLECTOR.collect(),
        ]
        return render(families, process=f"gateway-{self._settings.number}")
