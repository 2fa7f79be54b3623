"""Lets commands share a group of options, which one function checks and makes into one value."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer


def with_groups(
    *makers: Callable[..., Any],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A command's parameter that has a maker's name gives way to that maker's options."""
    groups = {make.__name__: make for make in makers}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        options = {name: inspect.signature(make).parameters for name, make in groups.items()}
        own = [p for name, p in inspect.signature(command).parameters.items() if name not in groups]
        every = own + [parameter for group in options.values() for parameter in group.values()]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            made = {
                name: groups[name](**{x: given.pop(x) for x in options[name]}) for name in groups
            }
            command(**made, **given)

        keywords = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in every]
        run.__dict__["__signature__"] = inspect.Signature(keywords)
        run.__annotations__ = {each.name: each.annotation for each in every}
        return run

    return decorate


def option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, show_envvar=False, **more)


def variables(prefix: str) -> dict[str, Any]:
    """For `app.command`. One line of help names them all, or they would crowd out the rest."""
    return {
        "context_settings": {"auto_envvar_prefix": prefix},
        "epilog": f"Each option is also a variable: --some-name is {prefix}_SOME_NAME.",
    }
