"""Defines an option, and a table of options with checked values. It must stay light enough for `--help`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, overload

from onnx_amp.errors import InputError, near_names

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class FileUse(Enum):
    """Says what a command does with the files that a value names."""

    READ = auto()
    WRITTEN = auto()
    SAMPLES = auto()
    METRICS = auto()


@dataclass(frozen=True)
class ValueType(Generic[T_co]):
    check: Callable[[Any], T_co]
    """This returns the value in its normal form, or raises ValueError with the reason."""
    flag_type: Any = str
    """The command line parses this type, and passes the result to `check`."""
    adds_up: bool = False
    """The flag adds to the value in a file, instead of replacing it."""
    use: FileUse | None = None
    from_flag: Callable[[Any], Any] | None = None
    """This converts a value that the flag spells in its own way."""

    @property
    def is_unset_when_empty(self) -> bool:
        """Returns whether an empty string means that the option is not set, as an unset environment variable gives."""
        return self.flag_type in (bool, Path)


class OptionError(InputError):
    """An option has a bad value. The message names its flag, and `in_table` names its key in a file."""

    def __init__(self, message: str, name: str = "", problem: str = "") -> None:
        super().__init__(message)
        self.name, self.problem = name, problem

    def in_table(self, *tables: str) -> str:
        """Returns the message for a key in a file, in place of a flag."""
        return f"key '{'.'.join((*tables, self.name))}': {self.problem}"


class UnknownOptionError(OptionError):
    def in_table(self, *tables: str) -> str:
        return f"unknown key '{'.'.join((*tables, self.name))}'.{self.problem}"


@dataclass(eq=False)
class Option(Generic[T]):
    """Declares one option in an `Options` class. On an instance of that class it reads as the option's value."""

    type: ValueType[T]
    default: T
    help: str
    metavar: str | None = None
    flag: str = ""
    """By default the flag is the option's name, with dashes."""
    replaces: str | None = None
    """This names another option, whose file this one may write over."""
    subject: str = ""
    """This is the option's heading in `--help`. By default it is that of the class that first declares it."""

    def __set_name__(self, owner: Any, name: str) -> None:
        self.name = name
        self.subject = self.subject or owner.subject
        self.flag = self.flag or f"--{name.replace('_', '-')}"

    @overload
    def __get__(self, options: None, owner: object) -> Self: ...
    @overload
    def __get__(self, options: "Options", owner: object) -> T: ...
    def __get__(self, options: "Options | None", owner: object) -> Any:
        return self if options is None else options.given.get(self.name, self.default)

    def checked(self, value: object) -> T:
        try:
            return self.type.check(value)
        except ValueError as error:
            flag = self.flag.partition("/")[0]
            problem = f"{str(error).rstrip('.')}."
            raise OptionError(f"{flag}: {problem}", self.name, problem) from error


class Options:
    """Holds checked values of the options that the class declares. None, or an empty list, counts as no value."""

    subject = "Options"

    def __init__(self, /, **values: Any) -> None:
        declared = self.declared()
        self.given: dict[str, Any] = {}
        for name, value in values.items():
            if name not in declared:
                hint = near_names(name, declared)
                raise UnknownOptionError(f"There is no option '{name}'.{hint}", name, hint)
            if value is not None and not (declared[name].type.is_unset_when_empty and value == ""):
                self.given[name] = declared[name].checked(value)
                if declared[name].type.adds_up and not self.given[name]:
                    del self.given[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self.given == other.given

    @classmethod
    def declared(cls) -> dict[str, Option[Any]]:
        """Returns the options in the order of the base classes, and then the class's own."""
        inherited = [base.declared() for base in cls.__bases__ if issubclass(base, Options)]
        found = {name: each for table in (*inherited, vars(cls)) for name, each in table.items()}
        return {name: each for name, each in found.items() if isinstance(each, Option)}

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """Picks this class's options out of a mapping that holds others too, such as a function's `locals()`."""
        return cls(**{name: values[name] for name in cls.declared() if name in values})

    def is_written(self, name: str) -> bool:
        """Returns whether the option names a file that the command writes."""
        return self.declared()[name].type.use is FileUse.WRITTEN

    def changed(self) -> dict[str, Any]:
        """Returns the values that are not the defaults."""
        return {name: value for name, value in self.given.items() if value != self.declared()[name].default}

    def updated(self, **values: Any) -> Self:
        """Returns a copy with these values on top. A value that adds up is added, and any other replaces."""
        merged = dict(self.given)
        for name, value in type(self)(**values).given.items():
            if self.declared()[name].type.adds_up and name in merged:
                value = [*merged[name], *(entry for entry in value if entry not in merged[name])]
            merged[name] = value
        return type(self)(**merged)
