"""What `ovbench doctor` finds."""

from pathlib import Path

from ovbench.artifacts.kernels.build import find_compiler
from ovbench.artifacts.llama.library import missing_extra, this_build
from ovbench.engines.benchmark_app.setup import find_benchmark_app
from ovbench.results.disturbances import unused_instructions
from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.child import call_in_child
from ovbench.system.console import format_bytes
from ovbench.system.energy import cpu_meter
from ovbench.system.errors import OvbenchError
from ovbench.system.gpu import gpu_cards
from ovbench.system.machine import Machine, available_memory, free_disk, this_machine

_NATIVE_BUILD = (
    "pip install --force-reinstall --no-cache-dir --no-deps --no-binary llama-cpp-python llama-cpp-python"
)


def diagnose() -> dict[str, str]:
    machine = this_machine()
    try:
        openvino = f"optimizes {', '.join(call_in_child(_optimized_types))}; runs {find_benchmark_app().path}"
    except OvbenchError as error:
        openvino = f"does not work: {error}"
    return {
        "CPU": f"{machine.cpu}, {machine.architecture}",
        "cores": f"{machine.physical_cores} physical, {machine.logical_cpus} logical, "
        f"{machine.usable_cpus} usable; NUMA nodes: {machine.numa_nodes}; "
        f"default threads: {machine.default_threads('latency')}",
        "instructions": " ".join(machine.isa) or "no vector extension that OpenVINO uses",
        "int8": _int8_support(machine),
        "bf16": "in hardware" if machine.computes_in("bf16") else "no: OpenVINO emulates it or runs f32",
        "f16": "in hardware" if machine.computes_in("f16") else "no: OpenVINO runs f32",
        "sparse decompression": "yes, with AMX" if machine.has_amx else "no: OpenVINO's needs AMX",
        "ovbench's kernel": _our_kernel(),
        "memory": f"{format_bytes(available_memory())} available of {format_bytes(machine.memory_bytes)}",
        "memory bandwidth": f"{measure_bandwidth(machine.default_threads('latency')) / 1e9:.1f} GB/s",
        "energy": "RAPL can be read" if cpu_meter() else "no: RAPL is missing, or readable by root only",
        "disk": f"{format_bytes(free_disk(Path()))} free here",
        "CUDA GPU": _gpus(),
        "OpenVINO": openvino,
        "llama.cpp": _llama_cpp(machine),
        "versions": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
    }


def _int8_support(machine: Machine) -> str:
    if machine.has_amx:
        return "AMX matrix units"
    if machine.int8_can_saturate:
        return "no VNNI: int8 kernels run, and need the 7-bit weights that the w8a8 recipes make"
    has_dot_product = {"avx_vnni", "avx512_vnni", "asimddp"} & set(machine.isa)
    return "dot-product instructions" if has_dot_product else "no dot-product instructions"


def _our_kernel() -> str:
    try:
        return f"compiled on first use, by {find_compiler()[0]}"
    except OvbenchError as error:
        return str(error)


def _llama_cpp(machine: Machine) -> str:
    if reason := missing_extra():
        return f"{reason} That compiles it for this CPU."
    try:
        build = call_in_child(this_build)
    except OvbenchError as error:
        return f"does not load: {error} To compile it for this CPU, run `{_NATIVE_BUILD}`."
    found = f"{build.version}, built with {' '.join(build.isa)}."
    if unused := unused_instructions(build.isa, machine):
        return f"{found} It lacks {', '.join(unused)}. To compile it for this CPU, run `{_NATIVE_BUILD}`."
    return f"{found} That is all that it can use of this CPU."


def _gpus() -> str:
    return "; ".join(f"{card.name}, {card.memory_bytes >> 20} MiB" for card in gpu_cards()) or "none found"


def _optimized_types() -> list[str]:
    import openvino as ov

    capabilities = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [name for name in capabilities if name.startswith(("FP", "BF", "INT"))]
