"""YAML files as plain data that remembers its line numbers."""

import io
import reprlib
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from sb3_lab.config.values import CONSTANTS, MAX_DEPTH
from sb3_lab.errors import UserError

MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000  # counted with aliases expanded

Keys = tuple[str | int, ...]
_STANDARD = "tag:yaml.org,2002:"
_TUPLE = _STANDARD + "python/tuple"  # as PyYAML writes one; it is read as data
_CONSTRUCTED_TAGS = {_STANDARD + name for name in ("null", "bool", "int", "float")}
_TEXT_TAGS = {_STANDARD + name for name in ("str", "timestamp", "value")}


@dataclass
class Document:
    path: Path
    data: Any = None
    lines: dict[Keys, int] = field(default_factory=dict)

    def place(self, *keys: str | int) -> str:
        """Return ``FILE, line N`` for the value under ``keys``, or for the nearest value that holds it."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.path}, line {self.lines.get(keys, 1)}"


def read_document(path: str | Path) -> Document:
    if Path(path).suffix == ".py":
        raise UserError(f"{path} is Python, and settings are never run as code. Write them as YAML.")
    reader = _Reader(Document(Path(path)))
    with warnings.catch_warnings(action="ignore"):  # ruamel remarks on reused anchors, which YAML allows
        return reader.read()


def read_ordered_dict(path: Path, names: Collection[str]) -> Document:
    """The entries ``names`` of an ``OrderedDict`` that PyYAML dumped, as RL Zoo does. The others may hold objects."""
    return _Reader(Document(path)).read_pairs(names)


def to_yaml(data: Any) -> str:
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style, writer.width = False, MAX_BYTES
    writer.representer.sort_base_mapping_type_on_output = False
    writer.representer.ignore_aliases = lambda _: True
    writer.representer.yaml_representers = writer.representer.yaml_representers | {
        str: _represent_text,
        list: _represent_sequence,
        tuple: _represent_sequence,
    }
    text = io.StringIO()
    writer.dump(data, text)
    return text.getvalue()


def _represent_text(representer: Any, text: str) -> Node:
    return representer.represent_scalar(_STANDARD + "str", text, style="'" if text.lower() in CONSTANTS else None)


def _represent_sequence(representer: Any, items: list[Any] | tuple[Any, ...]) -> Node:
    on_one_line = not any(isinstance(item, dict) for item in items)
    tag = _TUPLE if isinstance(items, tuple) else _STANDARD + "seq"
    return representer.represent_sequence(tag, list(items), flow_style=on_one_line)


class _Reader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.yaml = YAML(typ="safe", pure=True)
        self.yaml.max_depth = MAX_DEPTH
        self.visited = 0

    def read(self) -> Document:
        root = self._compose(self._read_bytes())
        self.document.data = None if root is None else self._construct(root, ())
        return self.document

    def read_pairs(self, names: Collection[str]) -> Document:
        match self._compose(self._read_bytes()):
            case SequenceNode(value=[SequenceNode(value=pairs)]):
                self.document.data = {}
            case _:
                raise self._make_error(0, "RL Zoo's list of pairs is needed here")
        for pair in pairs:
            match pair:
                case SequenceNode(value=[ScalarNode(value=name), value]) if name in names:
                    self.document.data[name] = self._construct(value, (name,))
        return self.document

    def _read_bytes(self) -> bytes:
        path = self.document.path
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        if len(content) > MAX_BYTES:
            line = content.count(b"\n") + 1
            raise UserError(f"{path}, line {line}: the file passes the limit of {MAX_BYTES // 1024} KB for settings.")
        return content

    def _compose(self, content: bytes) -> Node | None:
        try:
            return self.yaml.compose(content)
        except MaxDepthExceededError as error:
            raise self._make_error(error.problem_mark.line, f"nested more than {MAX_DEPTH} deep") from None
        except (YAMLError, AssertionError) as error:  # ruamel asserts on an unknown %YAML version
            mark = getattr(error, "problem_mark", None)
            problem = " ".join(getattr(error, part, None) or "" for part in ("context", "problem")).strip()
            line = mark.line if mark else content.count(b"\n", 0, getattr(error, "position", 0))
            raise self._make_error(line, f"not valid YAML ({problem or 'save it as UTF-8 text'})") from None

    def _construct(self, node: Node, keys: Keys) -> Any:
        self._check_limits(node, len(keys))
        self.document.lines.setdefault(keys, node.start_mark.line + 1)
        if isinstance(node, ScalarNode):
            return self._construct_scalar(node)
        if isinstance(node, SequenceNode) and node.tag in (_STANDARD + "seq", _TUPLE):
            items = [self._construct(item, (*keys, index)) for index, item in enumerate(node.value)]
            return tuple(items) if node.tag == _TUPLE else items
        pairs = self._merge_pairs(node, len(keys))
        self.document.lines |= {(*keys, name): key.start_mark.line + 1 for name, (key, _) in pairs.items()}
        return {name: self._construct(value, (*keys, name)) for name, (_, value) in pairs.items()}

    def _merge_pairs(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        """Return the key and value nodes of a mapping by name, those merged in with ``<<`` included."""
        if not isinstance(node, MappingNode) or node.tag != _STANDARD + "map":
            raise self._make_error(node.start_mark.line, f"a plain mapping is needed here, not {node.tag}")
        declared = self._get_pairs(node, depth)
        merged: dict[str, tuple[Node, Node]] = {}
        if "<<" in declared:
            _, sources = declared.pop("<<")
            for source in reversed(sources.value if isinstance(sources, SequenceNode) else [sources]):
                self._check_limits(source, depth + 1)
                merged |= self._merge_pairs(source, depth + 1)
        return merged | declared

    def _get_pairs(self, node: MappingNode, depth: int) -> dict[str, tuple[Node, Node]]:
        pairs: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._check_limits(key, depth)
            if not isinstance(key, ScalarNode):
                raise self._make_error(key.start_mark.line, "a key must be a name")
            if key.value in pairs:
                first = pairs[key.value][0].start_mark.line + 1
                raise self._make_error(
                    key.start_mark.line, f"{reprlib.repr(key.value)} is also set on line {first}; keep one"
                )
            pairs[key.value] = key, value
        return pairs

    def _construct_scalar(self, node: ScalarNode) -> Any:
        if node.tag in _TEXT_TAGS:
            # YAML 1.2 reads `no` as text, which is true; RL Zoo's files mean False.
            return node.value if node.style else CONSTANTS.get(node.value.lower(), node.value)
        if node.tag not in _CONSTRUCTED_TAGS:
            raise self._make_error(node.start_mark.line, f"the tag {node.tag} is not allowed; settings are plain data")
        try:
            return self.yaml.constructor.construct_object(node)
        except ValueError, LookupError:
            type_name = node.tag.removeprefix(_STANDARD)
            raise self._make_error(
                node.start_mark.line, f"{reprlib.repr(node.value)} is not a valid {type_name}"
            ) from None

    def _check_limits(self, node: Node, depth: int) -> None:
        self.visited += 1
        if depth > MAX_DEPTH:
            raise self._make_error(node.start_mark.line, f"nested more than {MAX_DEPTH} deep")
        if self.visited > MAX_VALUES:
            raise self._make_error(node.start_mark.line, f"more than {MAX_VALUES:,} values once aliases are expanded")

    def _make_error(self, line_from_zero: int, problem: str) -> UserError:
        return UserError(f"{self.document.path}, line {line_from_zero + 1}: {problem}.")
