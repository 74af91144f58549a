"""Makes flags of the declared settings. Loading those takes a moment, so it waits for the command itself."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

from typer.core import TyperCommand, TyperOption

if TYPE_CHECKING:
    from ovbench.settings import Setting

_PASSED_ON = "benchmark_app_args"  # What follows `--`.


class WithSettings(TyperCommand):
    """Its function finds the values that were given in `Context.obj`, by their keywords."""

    names: ClassVar[str] = ""
    single: ClassVar[str] = ""  # Lists of which it takes one number.

    def takes(self, name: str, setting: "Setting") -> bool:
        return name in f"{self.names} {self.single}".split()

    @functools.cached_property
    def _flags(self) -> list[TyperOption]:
        from ovbench.bench.request import all_settings

        taken = {name: own for name, own in all_settings().items() if self.takes(name, own)}
        return [_option(name, own, name in self.single.split()) for name, own in taken.items()]

    def get_params(self, ctx: Any) -> list[Any]:
        return [*self._flags, *super().get_params(ctx)]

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


def taking(names: str, single: str = "") -> type[WithSettings]:
    return type("Command", (WithSettings,), {"names": names, "single": single})


def _option(name: str, setting: "Setting", is_single: bool) -> TyperOption:
    flag, default, spelt = setting.flag, setting.field.default, f"--{name.replace('_', '-')}"
    if not flag.metavar:
        spellings = f"{spelt}/--no-{spelt[2:]}" if default else spelt
        return TyperOption(param_decls=[name, spellings], is_flag=True, default=default, help=flag.help)
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    return TyperOption(
        param_decls=[name, spelt],
        type=int if is_single else str,
        metavar="N" if is_single else flag.metavar.removesuffix(" ..."),
        multiple=setting.is_list and not is_single,
        help=flag.help + (f"  [default: {shown}]" if shown and not setting.field.default_factory else ""),
    )
