"""What import-linter cannot hold: small folders, one meaning for each name, and no circle of modules."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import pdeguard

SOURCES = sorted(Path(pdeguard.__file__).parent.rglob("*.py"))


def test_a_folder_holds_at_most_15_modules():
    counts = Counter(path.parent for path in SOURCES if path.stem != "__init__")
    assert not {folder: count for folder, count in counts.items() if count > 15}


def test_classes_share_a_name_only_where_one_extends_the_other():
    names = Counter(
        node.name
        for path in SOURCES
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef)
        and not any(getattr(base, "attr", None) == node.name for base in node.bases)
    )
    assert not [name for name, count in names.items() if count > 1]


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("pdeguard", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*TopologicalSorter(imports).static_order()]) == len(SOURCES)  # a circle raises CycleError
