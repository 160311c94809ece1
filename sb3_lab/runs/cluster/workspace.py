"""The user's modules and data files, copied to a temporary directory on a worker under their absolute paths."""

import copyreg
import importlib
import json
import os
import posixpath
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from sb3_lab.errors import UserError
from sb3_lab.runs.fingerprint.data_files import hash_file
from sb3_lab.runs.fingerprint.modules import Module, find_user_modules, is_installed
from sb3_lab.runs.fingerprint.user_code import UserCode

MAX_UPLOAD_BYTES = 2**30
_FILE_LITERAL = re.compile(r"""["']([\w.][\w./\\-]{0,200}\.\w{1,20})["']""")
_root, _client_drive = Path(), ""  # in a worker's process. The copy under `_root` omits the drive


class Workspace:
    """Installed packages and absolute data paths are not copied; the worker must have the same ones."""

    def __init__(self, codes: Collection[UserCode]) -> None:
        _register_path_reducer()
        modules = {module for code in codes for module in code.modules}
        data = {path: digest for code in codes for path, digest in code.data.file_digests.items()}
        uploaded = [module for module in modules if not is_installed(module.file)]
        self._module_digests = {module.name: module.digest for module in modules}
        self._file_digests = {str(path): digest for path, digest in data.items() if path.is_absolute()}
        self._working_directory, self._drive = _get_key(Path()), Path.cwd().drive.replace("\\", "/")
        self._import_directories = sorted({_get_key(_get_import_directory(module)) for module in uploaded})
        relative_paths = [path for path in data if not path.is_absolute()]
        self._files = read_files([*relative_paths, *(path for module in uploaded for path in _list_files(module))])

    def install(self, root: str) -> None:
        global _root, _client_drive
        _root, _client_drive = Path(root).resolve(), self._drive
        _register_path_reducer()
        write_files(self._files)
        (_root / self._working_directory).mkdir(parents=True, exist_ok=True)
        os.chdir(_root / self._working_directory)
        sys.path[:0] = [str(_root / directory) for directory in self._import_directories]
        importlib.invalidate_caches()
        found = {module.name: module.digest for module in find_user_modules(self._module_digests, ())}
        for name, _ in sorted(self._module_digests.items() - found.items()):
            raise UserError(f"The module {name} is missing or differs from the client's. Install the same version.")
        for path, digest in self._file_digests.items():
            if hash_file(path) != digest:
                raise UserError(f"{path} is missing or differs from the client's. Give a relative path to upload it.")


def read_files(paths: Iterable[Path]) -> dict[str, bytes]:
    """Return the contents for `write_files`."""
    sizes = {path: path.stat().st_size for path in paths if path.is_file()}
    if sum(sizes.values()) > MAX_UPLOAD_BYTES:
        raise UserError(
            f"The files to upload exceed {MAX_UPLOAD_BYTES:,} bytes. Copy {max(sizes, key=sizes.__getitem__)}"
            " to the workers, and give its absolute path."
        )
    return {_get_key(path): path.read_bytes() for path in sizes}


def write_files(files: Mapping[str, bytes]) -> None:
    """Call it on a worker. A relative path then finds the same file there as on the client."""
    for key, content in files.items():
        (_root / key).parent.mkdir(parents=True, exist_ok=True)
        (_root / key).write_bytes(content)


def restore_client_paths(text: bytes) -> bytes:
    """On a worker, replace each absolute path in the copy by the original's."""
    root = str(_root)
    spellings = (_root.as_posix(), root, repr(root)[1:-1], json.dumps(root)[1:-1])  # which differ on Windows
    for spelling in dict.fromkeys(spellings) if _root.is_absolute() else ():
        text = text.replace(os.fsencode(spelling), _client_drive.encode())
    return text


def matches_client_value(value: object, client_value: object) -> bool:
    """On a worker, whether the two differ only in the root of the copy and in path separators."""
    text, client_text = repr(value).encode(), repr(client_value).encode()
    if (restored := restore_client_paths(text)) == text:
        return text == client_text
    return restored.replace(rb"\\", b"/") == client_text.replace(rb"\\", b"/")


def get_relative_path(path: Path) -> Path:
    """The path of the copy on a worker. Unlike ``os.path.relpath``, it accepts another drive."""
    return Path(posixpath.relpath(f"/{_get_key(path)}", f"/{_get_key(Path())}"))


def _register_path_reducer() -> None:
    """Pickle a path as a ``Path``, since Linux cannot unpickle a ``WindowsPath``, nor Windows a ``PosixPath``."""
    copyreg.pickle(type(Path()), lambda path: (Path, (path.as_posix(),)))


def _get_key(path: Path) -> str:
    return "/".join(Path(os.path.normpath(path.absolute())).parts[1:])


def _get_import_directory(module: Module) -> Path:
    return module.file.parents[module.name.count(".") + (module.file.stem == "__init__")]


def _list_files(module: Module) -> Iterator[Path]:
    """The module's source, and the paths that its string literals may denote, as in ``DIRECTORY / "prices.csv"``."""
    yield module.file
    directories = [Path(), module.file.parent, *module.file.parent.glob("[!.]*/")]
    for name in set(_FILE_LITERAL.findall(module.file.read_text("utf-8", errors="ignore"))):
        yield from (directory / name for directory in directories)
