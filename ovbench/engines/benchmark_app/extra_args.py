"""The user's own benchmark_app flags, given after `--`."""

import re
from collections.abc import Sequence
from pathlib import Path

from ovbench.system.errors import InputError

_LONG_NAMES = {
    "--paths_to_input": "-i", "--path_to_model": "-m", "--target_device": "-d", "--batch_size": "-b",
    "--number_iterations": "-niter", "--time": "-t", "--api_type": "-api",
    "--number_infer_requests": "-nireq", "--maximum_inference_rate": "-max_irate", "--perf_counts": "-pc",
    "--perf_counts_sort": "-pcsort", "--cache_dir": "-cdir", "--load_from_file": "-lfile",
}  # fmt: skip
# With these, the row would describe another case than the one that ran.
_REFUSED = {
    "-m": "give the model as a TARGET",
    "-d": "benchmark_app rows are for the CPU",
    "-b": "use --batch",
    "-i": "ovbench writes the inputs",
    "-layout": "ovbench sets it",
    "-shape": "use --data-shape",
    "-data_shape": "use --data-shape",
    "-load_config": "use --load-config",
    "-latency_percentile": "rows hold medians",
    "-pcseq": "ovbench sets it",
}
_TAKES_PATH = {"-report_folder", "-exec_graph_path", "-dump_config", "-cdir", "-extensions"}
DURATION = {"-t", "-niter"}
NEEDS_WHOLE_RUN = DURATION | {
    "-max_irate", "-report_type", "-report_folder", "-json_stats", "-exec_graph_path", "-dump_config", "-pc",
    "-pcsort",
}  # fmt: skip

Flag = list[str]


def split_flags(arguments: Sequence[str]) -> list[Flag]:
    """Each flag with its values. Paths become absolute, as benchmark_app runs in the case's folder."""
    flags: list[Flag] = []
    for argument in arguments:
        if re.match(r"--?[A-Za-z]", argument):
            flags.append(argument.split("=", 1))
            if flag_name(flags[-1]) in _REFUSED:
                raise InputError(
                    f"{flags[-1][0]} cannot be passed to benchmark_app: {_REFUSED[flag_name(flags[-1])]}."
                )
        elif flags:
            flags[-1].append(argument)
        else:
            raise InputError(f"'{argument}' follows `--` but is no flag. Put targets before `--`.")
    return [
        [flag[0], *(str(Path(value).absolute()) for value in flag[1:])] if takes_path(flag) else flag
        for flag in flags
    ]


def takes_path(flag: Flag) -> bool:
    return flag_name(flag) in _TAKES_PATH


def flag_name(flag: Flag) -> str:
    return _LONG_NAMES.get(flag[0], "-" + flag[0].lstrip("-"))
