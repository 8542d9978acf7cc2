"""Imports users' own modules, and reads the code that is loaded from them, for the keys of stored folds.

A user's code is the module that a `_target_` names, with the modules that it imports from its own package or from
outside site-packages. Other imports are libraries: their versions are recorded, but are in no key.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

_LIBRARIES = {
    "__main__",
    "sweeps",
    "sklearn",
    "numpy",
    "scipy",
    "torch",
    "lightning",
    "hydra",
    "optuna",
    *sys.stdlib_module_names,
}


class UserCode(NamedTuple):
    """`texts` are by module, without comments and docstrings. `imported_names` are all that those modules import."""

    texts: dict[str, str]
    imported_names: frozenset[str]


_added_directories: list[str] = []
# By module name: its spec, which a reload replaces, and its code at load time.
_loaded_modules: dict[str, tuple[Any, UserCode]] = {}


def add_import_directories(config_dir: str | None) -> None:
    """Make the working directory and `config_dir` importable, replacing the directories of an earlier call."""
    remove_import_directories()
    directories = [Path.cwd(), *([Path(config_dir), Path(config_dir, "model")] if config_dir else [])]
    _added_directories.extend(name for path in directories if (name := str(path.absolute())) not in sys.path)
    sys.path += _added_directories


def remove_import_directories() -> None:
    sys.path[:] = [directory for directory in sys.path if directory not in _added_directories]
    _added_directories.clear()


def import_current_module(name: str) -> Any:
    """Import the module `name`, reloading it if it is user code that may differ from the source on disk."""
    if name.partition(".")[0] not in _LIBRARIES:
        importlib.invalidate_caches()
        code, spec = _read_code(name), getattr(sys.modules.get(name), "__spec__", None)
        if any(imported.partition(".")[0] == "monai" for imported in (name, *code.imported_names)):
            # MONAI 1.6 uses this decorator on import, and torch 2.16 has dropped it. Only TorchScript reads it.
            vars(importlib.import_module("torch.jit")).setdefault("interface", lambda cls: cls)
        if _loaded_modules.get(name) != (spec, code):
            for module_name in code.texts:
                _unload_module(module_name, has_changed=name in _loaded_modules and _loaded_modules[name][1] != code)
        _loaded_modules[name] = importlib.import_module(name).__spec__, code
    return importlib.import_module(name)


def get_loaded_code(module_names: Iterable[str]) -> UserCode:
    """Return the code of those of `module_names` that are a user's, as it was when each was imported or reloaded."""
    texts: dict[str, str] = {}
    imported_names: set[str] = set()
    for name in module_names:
        if name.partition(".")[0] not in _LIBRARIES:
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if name not in _loaded_modules or _loaded_modules[name][0] is not spec:
                _loaded_modules[name] = spec, _read_code(name)
            texts |= _loaded_modules[name][1].texts
            imported_names |= _loaded_modules[name][1].imported_names
    return UserCode(texts, frozenset(imported_names))


def _unload_module(name: str, has_changed: bool) -> None:
    if (path := _find_source(name, _locate_package)) and (has_changed or not _is_installed(path)):
        with suppress(OSError):  # bytecode is trusted after an edit that keeps the size, within a second
            Path(importlib.util.cache_from_source(str(path))).unlink()
        sys.modules.pop(name, None)


def _read_code(root_name: str) -> UserCode:
    texts: dict[str, str] = {}
    pending, visited, package = [root_name], set(), root_name.partition(".")[0]
    locate_package = cache(_locate_package)
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        path = _find_source(name, locate_package)
        if path and (name.partition(".")[0] == package or not _is_installed(path)):
            parent = name if path.name == "__init__.py" else name.rpartition(".")[0]
            texts[name], imported_names = _parse_source(path.read_bytes(), parent)
            pending += imported_names
    return UserCode(texts, frozenset(visited - {root_name}))


def _locate_package(name: str) -> str | None:
    """Return the path, without a suffix, of the top-level package or module `name`, unless it is a library."""
    if name in _LIBRARIES:
        return None
    spec = PathFinder.find_spec(name)
    with suppress(ValueError):  # an editable install has a finder of its own
        spec = spec or importlib.util.find_spec(name)
    locations = list(spec.submodule_search_locations or filter(None, [spec.origin])) if spec else []
    return locations[0].removesuffix(".py") if locations else None


def _find_source(name: str, locate_package: Callable[[str], str | None]) -> Path | None:
    """Return the file that importing `name` would load now, without importing anything."""
    package, *inner_names = name.split(".")
    if not (location := locate_package(package)):
        return None
    base = Path(location, *inner_names)
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


@lru_cache(maxsize=4096)
def _parse_source(source: bytes, parent: str) -> tuple[str, tuple[str, ...]]:
    """Return a module's code without comments and docstrings, and the names that it imports."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree), tuple(_list_imports(tree, parent))


def _list_imports(tree: ast.Module, parent: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
