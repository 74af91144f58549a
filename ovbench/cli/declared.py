"""Makes flags of the declared settings. Loading those takes a moment, so it waits for the command itself."""

import functools
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, ClassVar

from typer import Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

from ovbench.system.errors import InputError

if TYPE_CHECKING:
    from ovbench.system.settings import Setting

_PASSED_ON = "benchmark_app_args"  # What follows `--`.
_MOST_NEEDED = {
    "recommend": "data gguf max-perplexity-increase objective answers output dry-run",
    "run": "recipe gguf workload context users prompts target-users eval",
    "eval": "data answers tasks max-perplexity-increase",
    "compress": "recipe gguf calibration",
    "export": "kernel out",
}
_SET_BY_A_DECISION = (
    "workload eval engine users rate streams data_shape device dtype attention torch_mode "
    "served_model tokenizer request_timeout"
)
_DEFAULTS_OF_A_DECISION = {
    "data": "builtin",
    "max_perplexity_increase": "5%",
    "baseline": "the uncompressed model",
    "kernel": "stock and ours",
    "context": "the chats' median, or 512",
    "new_tokens": "the chats' median, or 32",
    "calibration": "the chats of --data, or wikitext2",
    "draft": "lookup",
    "seconds": "1",
    "time_budget": "100 to 600, by the model's size",
}


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """With the few that most people need first."""
        records = {param: record for param in self.get_params(ctx) if (record := param.get_help_record(ctx))}
        flags = {
            param.opts[0]: record for param, record in records.items() if param.param_type_name == "option"
        }
        usual = [flags.pop(f"--{flag}") for flag in _MOST_NEEDED.get(self.name or "", "").split()]
        parts = {
            "Arguments": [
                (name.partition(" <")[0], text)  # Without its type in Python.
                for param, (name, text) in records.items()
                if param.param_type_name == "argument"
            ],
            "Main options": usual,
            "More options" if usual else "Options": list(flags.values()),
        }
        for title, lines in parts.items():
            if lines:
                with formatter.section(title):
                    formatter.write_dl(lines)


class WithSettings(Command):
    """Its function finds the values that were given in `Context.obj`, by their keywords."""

    names: ClassVar[str] = ""
    single: ClassVar[str] = ""  # Lists of which it takes one number.

    def takes(self, name: str, setting: "Setting") -> bool:
        return name in f"{self.names} {self.single}".split()

    @functools.cached_property
    def _flags(self) -> list[Any]:
        from ovbench.bench.request import all_settings

        def function() -> None:
            """Typer makes options from a signature only."""

        taken = {name: setting for name, setting in all_settings().items() if self.takes(name, setting)}
        parameters = [
            _parameter(name, setting, name in self.single.split()) for name, setting in taken.items()
        ]
        vars(function)["__signature__"] = Signature(parameters)
        (app := Typer(add_completion=False)).command()(function)
        return get_command(app).params

    def get_params(self, ctx: Any) -> list[Any]:
        return [*self._flags, *super().get_params(ctx)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of a repeated flag the last counts, which would pass over a file in silence."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if given.count(flag) > 1 and not flag.multiple and (flag.metavar or "").startswith("FILE"):
                raise InputError(f"{flag.opts[0]} takes one file, and was given several. Give it once.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        values = {flag.name: ctx.params.pop(flag.name) for flag in self._flags}
        ctx.obj = {
            name: value for name, value in (values | ctx.meta.get("passed", {})).items() if value is not None
        }
        return super().invoke(ctx)


class Scoring(WithSettings):
    def takes(self, name: str, setting: "Setting") -> bool:
        return setting.flag.scores


class Timing(WithSettings):
    def takes(self, name: str, setting: "Setting") -> bool:
        return name != _PASSED_ON

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta["passed"] = {_PASSED_ON: args[cut + 1 :]}
        return super().parse_args(ctx, args[:cut])


class Deciding(Timing):
    """A decision sets some of `run`'s flags itself, takes one value of others, and has its own defaults."""

    @functools.cached_property
    def _flags(self) -> list[Any]:
        from ovbench.decision.question import SINGLE

        for flag in (flags := super()._flags):
            flag.hidden = flag.name in _SET_BY_A_DECISION.split()
            if flag.name in SINGLE:
                flag.metavar = flag.metavar.removesuffix(",...")
            if default := _DEFAULTS_OF_A_DECISION.get(flag.name):
                flag.help = f"{flag.help.partition('  [default')[0]}  [default: {default}]"
        return flags


def taking(names: str, single: str = "") -> type[WithSettings]:
    return type("Command", (WithSettings,), {"names": names, "single": single})


def _parameter(name: str, setting: "Setting", is_single: bool) -> Parameter:
    flag, default, spelt = setting.flag, setting.field.default, f"--{name.replace('_', '-')}"
    if not flag.metavar:
        option = Option(default, f"{spelt}/--no-{spelt[2:]}" if default else spelt, help=flag.help)
        return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=bool)
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    text = flag.help + (f"  [default: {shown}]" if shown and not setting.field.default_factory else "")
    option = Option(None, spelt, metavar="N" if is_single else flag.metavar.removesuffix(" ..."), help=text)
    kind = int if is_single else list[str] if setting.is_list else str
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=kind)
