"""The subcommands. What reads a model is imported late, to keep `tasuki` quick."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from tasuki import addresses, host
from tasuki.child import run_alone
from tasuki.cli import diagnosing, network_options, worker_options
from tasuki.cli.groups import variables, with_groups
from tasuki.cli.network_options import Post
from tasuki.cli.worker_options import DEFAULT_MODEL, Model
from tasuki.errors import StartupError
from tasuki.launcher.gateways import Front, Ports, launch_gateways
from tasuki.launcher.placement import Wishes, place_alone
from tasuki.settings import ClusterOptions, EngineOptions, HostShare, Role, WorkerSettings

VARIABLES = variables("TASUKI")

# Help is plain, since typer's tables cut long options' names short at 80 columns.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tasuki {version('tasuki')}")
        raise typer.Exit


@app.callback()
def tasuki(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM server that splits prefill from decode."""


@app.command(**VARIABLES)
@with_groups(
    network_options.front, worker_options.wishes, worker_options.engine, network_options.cluster
)
def serve(
    front: Front,
    wishes: Wishes,
    engine: EngineOptions,
    cluster: ClusterOptions,
    model: Model = DEFAULT_MODEL,
) -> None:
    """Serve a model on this machine. Starts a gateway, prefill workers and decode workers."""
    from tasuki.launcher.serve import Deployment, launch

    launch(Deployment(model, front, wishes, engine, cluster))


@app.command(**VARIABLES)
@with_groups(network_options.front, network_options.cluster)
def gateway(front: Front, cluster: ClusterOptions) -> None:
    """Run a gateway of a cluster."""
    _check_cluster(cluster, front.host)
    ports = Ports.open(front, cluster)
    if front.gateways > 1:
        launch_gateways(ports, cluster)
    else:
        _become("gateway", replace(ports.settings(cluster, 0), http_socket=ports.http.detach()))


def _worker_command(role: Role) -> Callable[..., None]:
    @with_groups(network_options.post, worker_options.engine, network_options.cluster)
    def worker(
        post: Post, engine: EngineOptions, cluster: ClusterOptions, model: Model = DEFAULT_MODEL
    ) -> None:
        from tasuki.launcher.preflight import prepare_model

        _check_cluster(cluster, post.endpoint.host)
        addresses.bind(post.endpoint.host, post.endpoint.port, "--port").close()
        addresses.bind(post.endpoint.host, cluster.metrics_port or 0, "--metrics-port").close()
        placement = place_alone(post.device, engine.tensor_parallel)
        folder, engine = prepare_model(model, engine, [(role, placement)])
        settings = WorkerSettings(
            role=role,
            name=role,
            model_names=post.names or (model,),
            folder=str(folder),
            host=HostShare(engine.tensor_parallel, host.available_memory()),
            placement=placement,
            options=engine,
            cluster=cluster,
            endpoint=post.endpoint,
        )
        _become(role, settings)

    return worker


for _role in Role:
    _help = f"Run one {_role} worker of a cluster."
    app.command(_role, help=_help, **VARIABLES)(_worker_command(_role))


app.command()(diagnosing.status)
app.command(**VARIABLES)(diagnosing.doctor)
app.add_typer(importlib.import_module("tasuki_loadtest.commands").app)


def _check_cluster(cluster: ClusterOptions, listening_on: str) -> None:
    if not cluster.redis:
        raise StartupError("--redis is required: it is how the services find each other")
    if not (cluster.secret or addresses.is_loopback(listening_on)):
        raise StartupError(
            f"others can reach {listening_on}: give every service a --cluster-secret"
        )


def _become(service: str, settings: object) -> NoReturn:
    """By name, since the core imports no service, and a gateway must never import torch."""
    run_alone(importlib.import_module(f"tasuki_{service}.__main__").main, settings)
