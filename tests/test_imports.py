import graphlib

import grimp


def test_no_file_imports_itself_through_others():
    graph = grimp.build_graph("ovbench", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules) > 100
