"""`status` and `doctor`. What they run is imported late, to keep `tasuki` quick."""

from typing import Annotated

import typer

from tasuki.cli import network_options, worker_options
from tasuki.cli.groups import with_groups
from tasuki.cli.worker_options import DEFAULT_MODEL, Model
from tasuki.launcher.placement import Wishes
from tasuki.settings import ClusterOptions, EngineOptions

LOCAL_GATEWAY = "http://127.0.0.1:8000"


def status(
    url: Annotated[str, typer.Argument(help="A gateway's HTTP address.")] = LOCAL_GATEWAY,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh it every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of /status.")] = False,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="TASUKI_API_KEY", help="Of several, the first is sent."),
    ] = None,
) -> None:
    """Show a running server's workers, links and latencies. Exits with 1 if it cannot serve."""
    from tasuki.status import client, session

    key = network_options.checked_key(api_key[0]) if api_key and api_key[0] else None
    gateway = client.Gateway.at(url, key)
    if watch:
        session.watch(gateway, as_json)
    elif not session.show(gateway, as_json):
        raise typer.Exit(1)


@with_groups(worker_options.wishes, worker_options.engine, network_options.cluster)
def doctor(
    wishes: Wishes,
    engine: EngineOptions,
    cluster: ClusterOptions,
    model: Model = DEFAULT_MODEL,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="For a bug report. It has no secrets.", allow_from_autoenv=False
        ),
    ] = False,
    check_timeout: Annotated[
        float, typer.Option(help="Seconds after which a check has failed.", min=0.1, max=86_400)
    ] = 180,
) -> None:
    """Check whether `serve` would work here with these options. It downloads no weights."""
    from tasuki.doctor import messages, session

    if not session.run(messages.Setup(model, wishes, engine, cluster), check_timeout, as_json):
        raise typer.Exit(1)
