import json
import subprocess

import pytest

import ovbench
from ovbench import InputError
from ovbench.sweeping.plan import builtin_sweeps
from ovbench.system.errors import Skipped
from ovbench.system.topology import place, read_cpus
from tests import tiny
from tests.bench.test_run import TOOLS


def plan(tmp_path, text, **options):
    (tmp_path / "sweep.txt").write_text(text)
    return ovbench.sweep(tmp_path / "sweep.txt", dry_run=True, out=tmp_path, results=tmp_path, **options)


def test_axes_rules_and_defaults(tmp_path):
    rows = plan(
        tmp_path,
        """
        models: tiny-llama
        recipes: [w8a8, w8a8-sparse70, w8a8]
        kv_dtypes: [fp16, int8]
        input_lengths: 32, 64
        exclude:
          - {kv_dtypes: u8, input_lengths: [64]}
          - {kernels: sparse, kv_dtypes: int8}
        include:
          - {recipes: int4, kv_dtypes: u8, input_lengths: 64}
          - {recipes: w8a8, workloads: step, input_lengths: 32}
        """,
    )
    assert sorted(
        (row["variant"], row["kernel"], row["kv_dtype"] or "", row["context"]) for row in rows
    ) == sorted(
        [
            *(
                (name, "stock", *shape)
                for name in ("w8a8", "w8a8-sparse70")
                for shape in (("f16", 32), ("f16", 64), ("u8", 32))
            ),
            *(("w8a8-sparse70", "sparse", "f16", context) for context in (32, 64)),
            ("int4", "stock", "u8", 64),
            ("w8a8", "stock", "", 32),
        ]
    )
    assert [row["builds"] for row in rows if row["builds"]] == [
        "w8a8",
        "w8a8-sparse70",
        "w8a8-sparse70/graphs/sparse",
        "int4",
    ]
    assert rows[0]["build_bytes"] == 2 * 256 * (768 + 3 * 512) + 2 * 1024 * 256


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("models: lama-2-7b", "Did you mean 'llama-2-7b'"),
        ("models: tiny-llama\nsockets: 64", "needs 64 sockets"),
        ("models: llama-2-13b\nbatch_sizes: 60000", "of memory"),
        ("models: tiny-llama\ninput_lengths: 4096", "past the limit"),
        ("models: tiny-llama\nengines: torch", "only simulate"),
    ],
)
def test_what_cannot_run_is_skipped_with_the_reason(tmp_path, settings, reason):
    (row,) = plan(tmp_path, f"recipes: int8\n{settings}")
    assert (row["status"], row["builds"]) == ("skipped", None)
    assert reason in row["reason"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "models: a\nrecipes: fp32\ninclude:\n  - kv_dtype: u8",
            "line 4: unknown key 'include.0.kv_dtype'. Did you mean 'kv_dtypes'",
        ),
        ("models: a\nrecipes: fp32\nbatch_sizes:\n  - 1\n  - many", "line 5: batch_sizes.1"),
        ("models: a\n\nrecipes: [w8a9]", "line 3: recipes: Unknown recipe 'w8a9'"),
        ("recipes: fp32", "the key 'models' is missing"),
        (
            f"models: a\nrecipes: fp32\nthreads: {list(range(1, 400))}\nbatch_sizes: {list(range(1, 400))}",
            "limit is 100,000",
        ),
        ("\nbash run_benchmark.sh -m a -in x", "line 2: -in x"),
        ("bash run_benchmark.sh -m a -d int3", "line 1: -d: Unknown recipe"),
        ("bash run_benchmark.sh -m a; touch ran", "unknown flag 'touch'"),
    ],
)
def test_a_bad_file_names_the_line_and_the_key(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plan(tmp_path, text)


def test_an_xft_list_is_read_as_text(tmp_path):
    line = "bash run_benchmark.sh -m tiny-llama -d bf16_w8a8 -kvd int8 -i 1 -w 0 -in 32 -out 8 -s 1"
    rows = plan(
        tmp_path,
        f"#!/bin/bash\ntouch {tmp_path}/ran\n# {line} -bs 4\n{line}\n{line} # again\n{line} \\\n -bs 2\n",
    )
    keys = ("variant", "engine", "kv_dtype", "context", "new_tokens", "sockets", "batch")
    assert [tuple(map(row.get, keys)) for row in rows] == [
        ("bf16_w8a8-dynamic", "openvino", "u8", 32, 8, 1, n) for n in (1, 2)
    ]
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs xFasterTransformer's list")
def test_xfts_own_list(tmp_path):
    path = tiny.SHARED / "samples/xft_test_case.txt"
    rows = ovbench.sweep(path, dry_run=True, out=tmp_path, results=tmp_path)
    assert len(rows) == len({line for line in path.read_text().splitlines() if line.startswith("bash ")})
    assert {row["model"] for row in rows if "no card" in (row["reason"] or "")} == {"qwen2-1_8b"}


@pytest.mark.parametrize("name", builtin_sweeps())
def test_builtin_sweeps_preview_without_heavy_libraries(tmp_path, name):
    for library in ("torch", "openvino", "transformers"):
        (tmp_path / f"{library}.py").write_text("raise SystemExit(9)")
    table = tiny.cli("sweep", name, "--dry-run", "--script", "all.bash", cwd=tmp_path, env={}).stdout
    rows = json.loads(tiny.cli("sweep", name, "--dry-run", "--format", "json", cwd=tmp_path).stdout)
    assert sum(
        line.startswith(tuple({f"{row['model']} " for row in rows})) for line in table.splitlines()
    ) == len(rows)
    assert rows[0]["variant"] in tiny.cli("sweep", name, "--coverage", cwd=tmp_path).stdout
    subprocess.run([TOOLS / "shellcheck", tmp_path / "all.bash"], check=True)


@pytest.fixture
def two_sockets(tmp_path):
    """Four cores in each, on two nodes, with second threads numbered from 8."""
    for number in range(16):
        (tmp_path / f"cpu{number}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{number}/node{number % 8 // 2}").mkdir()
        (tmp_path / f"cpu{number}/topology/physical_package_id").write_text(f"{number % 8 // 4}\n")
        (tmp_path / f"cpu{number}/topology/core_id").write_text(f"{number % 4}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "quota", "sockets", "threads", "cpus", "nodes"),
    [
        (range(16), 16, 1, None, (0, 1, 2, 3), (0, 1)),
        (range(16), 16, 2, None, tuple(range(8)), (0, 1, 2, 3)),
        (range(16), 16, 2, 4, (0, 1, 4, 5), (0, 2)),
        (range(16), 16, 1, 6, (0, 1, 2, 3, 8, 9), (0, 1)),
        (range(16), 16, None, 6, (0, 1, 2, 4, 5, 6), (0, 1, 2, 3)),
        (range(16), 3, 1, None, (0, 1, 2), (0, 1)),
        ([3, 6, 7, 14], 4, 1, None, (6, 7), (3,)),
    ],
)
def test_placement(two_sockets, allowed, quota, sockets, threads, cpus, nodes):
    placement = place(read_cpus(two_sockets, allowed), sockets, threads, quota)
    assert (placement.cpus, placement.nodes, placement.shares_cores) == (cpus, nodes, max(cpus) >= 8)


@pytest.mark.parametrize(("allowed", "sockets", "threads"), [([0, 1, 8], 2, None), (range(16), 1, 9)])
def test_a_placement_that_does_not_fit_is_skipped(two_sockets, allowed, sockets, threads):
    with pytest.raises(Skipped):
        place(read_cpus(two_sockets, allowed), sockets, threads, 16)
