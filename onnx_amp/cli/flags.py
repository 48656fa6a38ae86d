"""Makes a command's flags from the options that are declared for it."""

import functools
import inspect
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from onnx_amp.options.tables import Option, Options

Command = Callable[..., None]


class GroupedHelp(TyperCommand):
    """Lists the flags by subject. Typer does that only through Rich, whose import would double the wait."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], Options.subject: []}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else Options.subject
            if record := parameter.get_help_record(ctx):
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for subject, records in groups.items():
            if records:
                with formatter.section(subject):
                    formatter.write_dl(records)


def with_flags(*, required: tuple[str, ...] = (), **tables: type[Options]) -> Callable[[Command], Command]:
    """Gives a command a flag for each option of the `tables`. Each keyword names the parameter that gets those options.

    A `**flags` parameter gets the values as they are, for a function that must see its mistakes itself.
    """

    def decorate(command: Command) -> Command:
        declared = {name: option for table in tables.values() for name, option in table.declared().items()}

        @functools.wraps(command)
        def called(**arguments: Any) -> None:
            values = {name: _value(option, arguments.pop(name)) for name, option in declared.items()}
            checked = {name: table.among(values) for name, table in tables.items() if name != "flags"}
            command(**arguments, **checked, **(values if "flags" in tables else {}))

        own = [each for name, each in inspect.signature(command).parameters.items() if name not in tables]
        flags = [_flag(option, is_required=name in required) for name, option in declared.items()]
        # The sort puts the command's arguments first, and leaves its own keywords last in the help.
        called.__signature__ = inspect.Signature(sorted([*flags, *own], key=lambda each: each.kind))  # type: ignore[attr-defined]
        return called

    return decorate


def output_flag(metavar: str, help: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help=help)


def _flag(option: Option[Any], *, is_required: bool) -> inspect.Parameter:
    """Declares the flag with None as its default, which leaves the choice to a recipe or to the option's own."""
    default, help = option.default, option.help
    if isinstance(default, Enum | Path):
        help += f"  [default: {default}]"
    elif type(default) in (int, float):
        help += f"  [default: {default:g}]"
    flag = typer.Option(
        option.flag,
        metavar=option.metavar,
        help=help,
        case_sensitive=False,
        show_default=False,
        rich_help_panel=option.subject,
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if is_required else None,
        annotation=Annotated[option.type.flag_type | None, flag],
    )


def _value(option: Option[Any], parsed: Any) -> Any:
    if parsed is None or parsed == []:
        return None
    return option.type.from_flag(parsed) if option.type.from_flag else parsed
