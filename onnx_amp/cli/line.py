"""Reads the names of a command's outputs from its words, which works even where the parser refuses the line."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from onnx_amp.cli.flags import GroupedHelp
from onnx_amp.errors import InputError
from onnx_amp.files import DEFAULT_ROOT, same_file
from onnx_amp.options.declared import PipelineOptions, ReportOptions
from onnx_amp.reports.earlier import remove_earlier_reports

HELP_FLAGS = ["-h", "--help"]


@dataclass(frozen=True)
class CommandLine:
    reports: dict[str, Path]
    """These are the paths of the reports, by the name of each option."""
    out: Path | None
    others: list[str]
    """The remaining words. Any of them may name an input."""

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        names = {option.flag: option.name for option in (*ReportOptions.declared().values(), PipelineOptions.out)}
        values: dict[str, str] = {}
        others: list[str] = []
        remaining = iter(words)
        for word in remaining:
            flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
            if word == "--":
                others += remaining
            elif flag in names:
                values[names[flag]] = value if equals else next(remaining, "")
            else:
                others += filter(None, (flag, value))
        paths = {name: Path(value) for name, value in values.items() if value}
        out = paths.pop("out", None)
        return cls(paths, out, others)

    def remove_earlier_reports(self) -> None:
        if set(HELP_FLAGS).isdisjoint(self.others):
            paths = [path for path in self.reports.values() if not self._is_left_to_run(path)]
            remove_earlier_reports(paths, inputs=self.others)

    def _is_left_to_run(self, report: Path) -> bool:
        """Returns whether the report lies in `run`'s folder, where `run` removes it along with its outputs."""
        if self.others[:1] != ["run"]:
            return False
        return same_file(report.parent, self.out) if self.out else same_file(report.parent.parent, DEFAULT_ROOT)


class RunCommand(GroupedHelp):
    """Reports a usage error in `run`'s folder too, since `run` writes reports there that no flag names."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = list(args)  # The parser consumes the list.
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # Typer's releases have no public class in common for a usage error.
            if getattr(error, "exit_code", None) == InputError.exit_status:
                from onnx_amp.pipeline.run import report_bad_options

                line = CommandLine.of(words)
                cause = InputError(error.format_message())  # type: ignore[attr-defined]
                report_bad_options(
                    cause, self._model_among(words), {**line.reports, "out": line.out, "words": line.others}
                )
            raise

    def _model_among(self, words: Sequence[str]) -> str | None:
        """Returns the first word that is no flag's value. One after an unknown flag may be, so it comes second."""
        switches: set[str] = set()
        with_value: set[str] = set()
        for each in self.params:
            (switches if getattr(each, "is_flag", False) else with_value).update(each.opts, each.secondary_opts)
        sure: list[str] = []
        possible: list[str] = []
        for before, word in pairwise(["--", *words]):
            if not word.startswith("-") and not (before.startswith("-") and before in with_value):
                is_unknown = before.startswith("-") and before not in {*switches, "--"} and "=" not in before
                (possible if is_unknown else sure).append(word)
        return next(iter(sure + possible), None)
