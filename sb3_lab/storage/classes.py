"""Class paths in files, and the allowlist and trust rules for importing them."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sb3_lab import registry
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.storage.known_classes import ROLE_OF_SETTING, ROLES
from sb3_lab.storage.migrations.renames import MOVED_CLASSES

type Trust = Iterable[str | Callable[..., Any]] | str
"""Names of modules (with their submodules) that may be imported, and classes or functions supplied as they are."""


class _Everything(tuple[str, ...]):
    """A sentinel type, which no string from a command line or a file can equal."""


EVERYTHING: Trust = _Everything()
"""Trusts all modules. For settings that the user passed directly."""

MAIN = "__main__"
_MODULE_NAME = re.compile(r"\w+(\.\w+)*")


class UntrustedError(UserError):
    """A file names code that the caller has not agreed to import."""


def get_role(setting: str) -> str:
    """The role of a class given for ``setting``. The setting decides the role, never the file."""
    return ROLE_OF_SETTING.get(setting, "layer")


def get_class_path(cls: type) -> str:
    """Return the path to store: the allowlisted alias, which is stable across releases, else the qualified name."""
    own = _get_qualified_name(cls)
    listed = (name for role in ROLES for name, found in _iterate_aliases(own, role) if found is cls)
    return next(listed, own)


def resolve(name: str, role: str, trust: Trust = ()) -> Any:
    """Return the class called ``name`` if it is listed for ``role``, supplied in ``trust``, or in a trusted module."""
    name = _upgrade_path(name)
    found = _find_listed(name, role) or find_supplied(name, trust) or import_trusted(name, role, trust)
    if not (isinstance(found, type) and issubclass(found, _get_base_class(role))):
        raise UserError(f"{name!r} cannot serve as {role}: that takes a subclass of {ROLES[role].base}.")
    return found


def is_listed(name: str, role: str) -> bool:
    return _upgrade_path(name) in get_listed_classes(role)


def get_listed_classes(role: str) -> dict[str, registry.ClassRef]:
    """The classes that need no trust in ``role``, by the names that files give them."""
    return _get_builtin_classes(role) | _index_by_name(registry.get_trusted_classes(role, registry.get_custom_specs()))


@functools.cache
def _get_builtin_classes(role: str) -> dict[str, registry.ClassRef]:
    fixed = [f"{module}:{name}" for module, names in ROLES[role].known.items() for name in names.split()]
    return _index_by_name([*fixed, *registry.get_trusted_classes(role, registry.get_builtin_specs())])


def _index_by_name(references: Iterable[registry.ClassRef]) -> dict[str, registry.ClassRef]:
    return {item.replace(":", ".") if isinstance(item, str) else _get_qualified_name(item): item for item in references}


def get_module_name(name: str) -> str:
    """The module of ``module.Name`` or ``module:Outer.Name``."""
    return name.partition(":")[0] if ":" in name else name.partition(".<locals>")[0].rpartition(".")[0]


def get_defining_module(name: str) -> str:
    """The module that defined ``module:Name``, which `import_trusted` needs too. Empty unless that is imported."""
    module, _, path = name.partition(":")
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module))
    return str(getattr(_unwrap(found), "__module__", ""))


def get_trusted_modules(trust: Trust) -> list[str]:
    return [entry for entry in get_trust_entries(trust) if isinstance(entry, str)]


def is_trusted(module: str, trust: Trust) -> bool:
    return trust is EVERYTHING or any(
        module == name or module.startswith(f"{name}.") for name in get_trusted_modules(trust)
    )


def require_trust(module: str, trust: Trust, named: str, hint: str = "") -> None:
    """Raise unless ``module`` may be imported. ``named`` describes the reference in the error."""
    if not _MODULE_NAME.fullmatch(module):
        raise UserError(f"{named} does not name a module. Write it as module.Name.{hint}")
    if not is_trusted(module, trust):
        raise UntrustedError(
            f"{named} needs the module {module!r}, and importing it runs its code. "
            f"If you trust it, pass --trust {module} or trust=[{module!r}].{hint}"
        )


def find_supplied(name: str, trust: Trust) -> Any:
    """A supplied class is matched by its bare name, since a script's classes move when it becomes a module."""
    provided = [(_get_qualified_name(entry), entry) for entry in get_trust_entries(trust) if not isinstance(entry, str)]
    exact = (entry for own, entry in provided if own.replace(":", ".") == name.replace(":", "."))
    moved = (entry for own, entry in provided if _get_bare_name(own) == _get_bare_name(name))
    return next(exact, None) or next(moved, None)


def import_trusted(name: str, role: str, trust: Trust) -> Any:
    module = get_module_name(name)
    path = name[len(module) + 1 :]
    module = _find_script_module(path, role, trust) if module == MAIN else module
    require_trust(
        module,
        trust,
        f"The {role} {name!r}",
        format_suggestion(name, get_listed_classes(role) if role in ROLES else ()),
    )
    found = _import(module, path, name)
    # A trusted module also exposes the names that it imported from untrusted modules.
    require_trust(str(getattr(_unwrap(found), "__module__", module)), trust, f"The {role} {name!r}")
    return found


@functools.cache
def _get_base_class(role: str) -> type:
    return registry.import_reference(ROLES[role].base)


def _find_script_module(path: str, role: str, trust: Trust) -> str:
    """Return the trusted module that defines ``path``, which was saved from ``__main__``."""
    for module in [MAIN] if trust is EVERYTHING else get_trusted_modules(trust):
        if hasattr(sys.modules.get(module) or _import(module, "", module), path.partition(".")[0]):
            return module
    raise UntrustedError(
        f"The {role} {path} was defined in a script or notebook, and files hold no code. "
        f"Pass it as trust=[{_get_bare_name(path)}], or name the module that holds it with --trust MODULE."
    )


def _upgrade_path(name: str) -> str:
    module, dot, bare = name.rpartition(".")
    return MOVED_CLASSES.get(name) or f"{MOVED_CLASSES.get(module, module)}{dot}{bare}"


def get_trust_entries(trust: Trust) -> Iterable[Any]:
    return [trust] if isinstance(trust, str) or callable(trust) else trust or ()


def _unwrap(code: Any) -> Any:
    return _unwrap(code.func) if isinstance(code, functools.partial) else code


def _get_qualified_name(code: Any) -> str:
    code = _unwrap(code)
    return f"{code.__module__}{':' if '.' in code.__qualname__ else '.'}{code.__qualname__}"


def _get_bare_name(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def _iterate_aliases(name: str, role: str) -> Iterator[tuple[str, type]]:
    """The listed names that could be public aliases of ``name``, with their classes."""
    bare = _get_bare_name(name)
    for known, reference in get_listed_classes(role).items():
        if (
            bare in known
            and bare == _get_bare_name(known)
            and f"{get_module_name(name)}.".startswith(f"{get_module_name(known)}.")
        ):
            yield known, registry.import_reference(reference)


def _find_listed(name: str, role: str) -> type | None:
    dotted = name.replace(":", ".")
    found = (cls for known, cls in _iterate_aliases(name, role) if {name, dotted} & {known, _get_qualified_name(cls)})
    return next(found, None)


def _import(module: str, path: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        hint = "Check the name and PYTHONPATH, or supply the class itself: trust=[TheClass]."
        raise UserError(f"Cannot import {name!r} ({error}). {hint}") from error
