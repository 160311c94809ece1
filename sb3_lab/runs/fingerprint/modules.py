"""The user's own modules, found by following import statements. None is imported here."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import struct
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import gymnasium as gym

from sb3_lab.errors import is_library_module

_BUILTIN_MODULES = {"sb3_lab", "sb3_lab_envs", "__main__"}
_DIGESTS_AT_IMPORT: dict[str, tuple[ModuleSpec, str | None]] = {}  # each imported module's digest, when first seen


@dataclass(frozen=True)
class Module:
    name: str
    file: Path
    digest: str  # which comments and layout do not change

    def is_edited(self) -> bool:
        return not self.file.is_file() or _parse_module(self.file.read_bytes(), "")[0] != self.digest

    def is_outdated_in_memory(self) -> bool:
        """Whether this process imported the file before its last edit. A reload gives a module a new spec."""
        spec = getattr(sys.modules.get(self.name), "__spec__", None)
        if spec is None:
            return False
        if self.name not in _DIGESTS_AT_IMPORT or _DIGESTS_AT_IMPORT[self.name][0] is not spec:
            _DIGESTS_AT_IMPORT[self.name] = spec, None if self._is_newer_than_its_bytecode(spec) else self.digest
        return _DIGESTS_AT_IMPORT[self.name][1] != self.digest

    def _is_newer_than_its_bytecode(self, spec: ModuleSpec) -> bool:
        with contextlib.suppress(OSError, struct.error), Path(spec.cached or "").open("rb") as bytecode:
            by_hash, *stamp = struct.unpack("<4xIII", bytecode.read(16))  # PEP 552
            status = self.file.stat()
            return not by_hash and stamp != [int(status.st_mtime) & 0xFFFFFFFF, status.st_size]
        return False


def find_user_modules(named: Iterable[str], used: Iterable[str]) -> list[Module]:
    """Return the modules of the user's project among these, and among all that they import.

    A package that the settings have ``named`` counts as the user's even where pip has installed it.
    """
    packages = {name.partition(".")[0] for name in named if not is_library_module(name)}
    pending, visited, found = [*named, *used], {""}, []
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        top = name.partition(".")[0]
        if top in _BUILTIN_MODULES or not (top in packages or _is_in_project(top)):
            continue
        pending.append(name.rpartition(".")[0])
        if (spec := _find_spec(name)) and spec.origin and (file := Path(spec.origin)).is_file():
            package = name if spec.submodule_search_locations is not None else name.rpartition(".")[0]
            digest, imports, env_ids = _parse_module(file.read_bytes(), package)
            found.append(Module(name, file, digest))
            pending += [*imports, *filter(None, map(_get_env_module, env_ids))]
    return sorted(found, key=lambda module: module.name)


def _is_in_project(top: str) -> bool:
    spec = _find_spec(top)
    locations = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    return any(not is_installed(Path(str(location))) for location in locations or ())


def is_installed(path: Path) -> bool:
    standard = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), f"{sys.base_prefix}/DLLs"]
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, standard))


def _find_spec(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, basename = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name) if name.isidentifier() else None
    folders = getattr(_find_spec(parent), "submodule_search_locations", None)  # find_spec would import the parent
    return PathFinder.find_spec(basename, list(folders)) if folders else None


def _get_env_module(env_id: str) -> str:
    module, _, name = env_id.rpartition(":")
    creator = getattr(gym.registry.get(name), "entry_point", "")
    return module or (creator.partition(":")[0] if isinstance(creator, str) else getattr(creator, "__module__", ""))


@functools.lru_cache(maxsize=1024)
def _parse_module(content: bytes, package: str) -> tuple[str, list[str], list[str]]:
    """Return a file's digest, the modules that it may import, and the environments that it makes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(content)
        content = ast.unparse(tree).encode(errors="backslashreplace")
    except SyntaxError, ValueError, RecursionError:  # a compiled extension, for one
        tree = ast.parse("")
    nodes = list(ast.walk(tree))
    imports = [name for node in nodes for name in _list_imports(node, package)]
    env_ids = [text for node in nodes for text in _get_first_argument(node, "make", "make_vec", "make_vec_env")]
    return hashlib.sha256(content).hexdigest()[:16], imports, env_ids


def _list_imports(node: ast.AST, package: str) -> Iterator[str]:
    with contextlib.suppress(ImportError):  # a relative import that leads out of its package
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{base}.{alias.name}" for alias in node.names)
        for name in _get_first_argument(node, "import_module", "__import__"):
            yield importlib.util.resolve_name(name, package)


def _get_first_argument(node: ast.AST, *functions: str) -> list[str]:
    """The text that ``node`` passes first, if it calls a function with one of these names."""
    match node:
        case ast.Call(ast.Name(called) | ast.Attribute(attr=called), [ast.Constant(str(text)), *_]):
            return [text] if called in functions else []
    return []
