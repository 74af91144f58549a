import graphlib
import json
import subprocess
import sys

import grimp

from ovbench.text.tokenizer import PROBE
from tests import tiny

TOKENIZE = """
import json, pathlib, sys
from ovbench.text.tokenizer import PROBE, load_tokenizer, without_torch
tokenizer = without_torch(load_tokenizer, False)(pathlib.Path(sys.argv[1]), False)
print(json.dumps([tokenizer(PROBE).input_ids, "torch.nn" in sys.modules]))
"""


def test_no_file_imports_itself_through_others():
    graph = grimp.build_graph("ovbench", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules) > 100


def test_a_process_that_only_tokenizes_gets_the_same_ids_without_pytorch(built):
    """It needs a new interpreter, as the children of the tests start with PyTorch loaded."""
    found = subprocess.check_output([sys.executable, "-c", TOKENIZE, built.checkpoint])
    assert json.loads(found) == [tiny.tokenizer_of(built.checkpoint)(PROBE).input_ids, False]
