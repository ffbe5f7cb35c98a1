"""Checks the rules of docs/internals/architecture.md that import-linter cannot. `make lint` runs both.

C++ includes point downwards. The adapters and the command line import only public names of foveal. Private
names of other packages are used only in the modules that gather them.
"""

import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# From the top down. A file may include its own folder and the rows below, but no other folder of its row.
CPP_ROWS = [
    ["bindings"],
    ["src/layers"],
    ["src/ops"],
    ["src/backends/*"],
    ["src/backends/gpu"],  # what the GPU back ends share
    ["src/backends"],
    ["src/problem"],
    ["src/runtime"],
    ["include/foveal/layers"],
    ["include/foveal"],
    ["kernels/*/*"],  # a feature's kernels for one back end
    ["kernels/*"],
    ["kernels/attention/*"],  # what several features share
    ["kernels/attention"],
    ["kernels/variants", "kernels/builtin"],
    ["kernels/arch/*"],
    ["kernels/base"],
]
REGISTRY = "src/backends/registry.cpp"  # It lists the back ends, so it includes them all.

PUBLIC_NAMES_ONLY = ("cli", "compat", "integrations")
INTERNALS = ("torch_internals.py", "integrations/hf/internals.py", "integrations/megatron/internals.py")
# Public despite the underscore: a named tuple's members, and the suffix of a key in a `state_dict`.
NOT_PRIVATE = {"_", "_asdict", "_fields", "_replace", "_extra_state"}


def row_of(folder):
    """That of the pattern with the fewest wildcards."""
    matches = [
        (pattern.count("*"), row)
        for row, patterns in enumerate(CPP_ROWS)
        for pattern in patterns
        if Path("/", folder).match(f"/{pattern}")
    ]
    if not matches:
        sys.exit(f"{folder} has no row in CPP_ROWS of {__file__}")
    return min(matches)[1]


def may_include(folder, other):
    if folder.parts[:2] == ("src", "backends") and folder.name == "cpu" and other.name == "gpu":
        return False
    gpu_back_ends = {"hopper", "portable"}
    if {folder.name, other.name} == gpu_back_ends:
        return False
    return folder == other or row_of(folder) < row_of(other)


def cpp_faults(root):
    for top in ("bindings", "include", "kernels", "src"):
        for path in sorted((root / top).rglob("*.[ch][pu][ph]")):
            file = path.relative_to(root)
            for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
                places = (file.parent, "include", "src", "kernels")
                found = next((Path(place, name) for place in places if (root / place / name).exists()), None)
                if found and str(file) != REGISTRY and not may_include(file.parent, found.parent):
                    yield f"{file} includes {found}, which is not below it"


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_PRIVATE


def imported_paths(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def defined_names(tree):
    """Functions, classes, variables, and the attributes that a class gives its objects."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def used_attributes(node):
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in (
        "getattr",
        "hasattr",
        "setattr",
        "attrgetter",
    ):
        names = node.args[:2]
        return [
            each.value for each in names if isinstance(each, ast.Constant) and isinstance(each.value, str)
        ]
    return []


def python_faults(package):
    trees = {
        path.relative_to(package): ast.parse(path.read_bytes()) for path in sorted(package.rglob("*.py"))
    }
    own = {name for tree in trees.values() for name in defined_names(tree)}
    for file, tree in trees.items():
        for node in ast.walk(tree):
            foreign = [name for name in used_attributes(node) if is_private(name) and name not in own]
            for path in imported_paths(node):
                parts = path.split(".")
                if not any(map(is_private, parts)) or parts[0] == "__future__":
                    continue
                if parts[0] != "foveal":
                    foreign.append(path)
                elif file.parts[0] in PUBLIC_NAMES_ONLY and parts[1] != file.parts[0]:
                    yield f"{file}:{node.lineno} imports {path}, which is not public"
            if str(file) not in INTERNALS:
                for name in foreign:
                    yield f"{file}:{node.lineno} uses {name}, which belongs in one of {', '.join(INTERNALS)}"


if __name__ == "__main__":
    sys.exit("\n".join([*cpp_faults(ROOT), *python_faults(ROOT / "python" / "foveal")]) or 0)
