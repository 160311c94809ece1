"""Distinguishing code whose behaviour is known from user code, which may hold Python state that no trace can see."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_lab.common.spaces.predicting import TranslatedPredict
from sb3_lab.common.utils.torch_private import GLOBAL_HOOKS, get_gradient_hooks, get_module_hooks, is_bare

# Narrower than the libraries of `errors`: an object of another one, such as a `functools.partial`, may wrap user code.
KNOWN_PACKAGES = frozenset(
    {"builtins", "typing", "torch", "gymnasium", "ale_py", "stable_baselines3", "sb3_contrib"}
    | {"sb3_lab", "sb3_lab_envs"}
)
# Methods of a network that have run before any update does, or that never run in one.
_CONSTRUCTION_METHODS = (
    *("__init__", "__annotate", "_build", "make_"),
    *("reset_parameters", "_get_constructor_parameters", "extra_repr"),
)


def get_package(code: Any) -> str:
    """A function's globals name its real module, where ``functools.wraps`` would give another's."""
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or ""
    return module.partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_known(function_or_class: Any) -> bool:
    return get_package(function_or_class) in KNOWN_PACKAGES


def get_custom_classes(instance: object) -> list[type]:
    return [cls for cls in type(instance).__mro__ if not _is_known(cls) and cls.__name__ != "ABC"]


def is_overridden(instance: object, *methods: str) -> bool:
    """Whether user code replaces one of ``methods``, in a subclass or on the instance."""
    attributes, cls = instance.__dict__, type(instance)
    for name in methods:
        if name in attributes and type(attributes[name]) is not TranslatedPredict:
            return True
        if not _is_known(getattr(cls, name, object)):
            return True
    return False


def is_unmodified(module: nn.Module, *methods: str) -> bool:
    """Whether a function that is equivalent to the built-in ``methods`` may be called in place of ``module``."""
    return is_bare(module) and not (any(GLOBAL_HOOKS) or is_overridden(module, *methods))


def replaces_update(cls: type) -> bool:
    """Whether a custom ``train`` runs its own gradient steps, as SB3's does, instead of calling the inherited one."""
    methods = (vars(base)["train"] for base in cls.__mro__ if "train" in vars(base) and not _is_known(base))
    name_lists = (method.__code__.co_names for method in map(inspect.unwrap, methods) if hasattr(method, "__code__"))
    return any("train" not in names or ("backward" in names and "super" not in names) for names in name_lists)


def find_uncompilable_overrides(model: object, methods: Iterable[str]) -> Iterator[str]:
    """Describe each of ``methods`` that is overridden outside a class with ``compilable = True``."""
    for name in methods:
        classes = [cls for cls in type(model).__mro__ if name in vars(cls) and not _is_known(vars(cls)[name])]
        if name in vars(model):
            yield f"{name} has been replaced on the model"
        yield from (_describe_uncompilable(cls, name) for cls in classes if not vars(cls).get("compilable"))


def has_custom_code(module: nn.Module) -> bool:
    return any(_find_custom_methods(module))


def get_custom_method_names(modules: Iterable[nn.Module]) -> set[str]:
    """Those that override a library's method, and which library code may therefore call."""
    return {
        name
        for module in modules
        for _, name in _find_custom_methods(module)
        if any(name in vars(cls) for cls in type(module).__mro__ if _is_known(cls))
    }


def find_uncompilable_methods(modules: Iterable[nn.Module]) -> Iterator[str]:
    """Describe each custom method of ``modules``, unless its class or the module has ``compilable = True``."""
    for module in modules:
        for cls, name in _find_custom_methods(module):
            if not vars(module).get("compilable", vars(cls).get("compilable")):
                yield _describe_uncompilable(cls, name)


def _find_custom_methods(module: nn.Module) -> Iterator[tuple[type, str]]:
    module_type = type(module)
    if not _is_known(module_type.forward):
        yield next(cls for cls in module_type.__mro__ if "forward" in vars(cls)), "forward"
    if get_package(module_type) == "torch" and not module_type.__module__.startswith("torch.nn.modules."):
        yield module_type, "forward"  # compiled or parametrised: torch's wrapper around other code
    for cls in get_custom_classes(module):
        for name, value in vars(cls).items():
            is_method = hasattr(value, "__get__") and name not in ("__dict__", "__weakref__")
            if is_method and not name.startswith(_CONSTRUCTION_METHODS):
                yield cls, name


def _describe_uncompilable(cls: type, method: str) -> str:
    return f"{cls.__name__}.{method} may hold state in Python (if it does not, give its class `compilable = True`)"


def find_hooks_and_patches(modules: Iterable[nn.Module]) -> Iterator[str]:
    """Describe what has been attached to ``modules`` from outside, which ``compilable`` does not cover."""
    if any(GLOBAL_HOOKS):
        yield "torch has global module hooks"
    for module in modules:
        module_type = type(module)
        hooks = [hook for table in get_module_hooks(module) for hook in table.values()]
        has_gradient_hooks = any(any(get_gradient_hooks(weight)) for weight in module.parameters(recurse=False))
        if has_gradient_hooks or any(get_package(hook) != "sb3_lab" for hook in hooks):
            yield f"a {module_type.__name__} has hooks"
        for name, value in vars(module).items():
            if callable(value) and not isinstance(value, type | TranslatedPredict) and hasattr(module_type, name):
                yield f"a {module_type.__name__}'s {name} has been replaced"


def can_run_user_code(model: Any, callback: BaseCallback) -> bool:
    """Whether ``learn`` may call user code outside the traced functions, which could change the model at any step."""
    attributes = vars(model)
    is_patched = any(
        _is_custom_function(value) or (callable(value) and hasattr(type(model), name))
        for name, value in attributes.items()
    )
    buffers = attributes.get("replay_buffer"), attributes.get("rollout_buffer")
    components = (model, model.policy, *buffers, model.action_noise, model.logger, *model.logger.output_formats)
    is_custom = is_patched or any(map(get_custom_classes, components))
    return is_custom or not (is_read_only(callback) and is_known_environment(model.env))


def _is_custom_function(value: Any) -> bool:
    """Whether ``value`` is a user-defined callable, such as a schedule."""
    while isinstance(value, FloatSchedule):
        value = value.value_schedule
    return callable(value) and not isinstance(value, type) and get_package(value) not in KNOWN_PACKAGES


def is_empty_callback(callback: BaseCallback) -> bool:
    """Whether it is what SB3 makes of ``callback=None``."""
    return type(callback) is ConvertCallback and callback.callback is None


def is_read_only(callback: BaseCallback) -> bool:
    if isinstance(callback, CallbackList) and not get_custom_classes(callback):
        return all(map(is_read_only, callback.callbacks))
    return is_empty_callback(callback) or vars(type(callback)).get("leaves_model_alone", False)


def is_known_environment(env: Any) -> bool:
    """Whether stepping ``env`` runs no user code in this process."""
    layers = env.envs if isinstance(env, DummyVecEnv) else [vars(env).get(name) for name in ("venv", "env")]
    functions = [value for value in vars(env).values() if inspect.isfunction(value)]  # as in `TransformReward`
    is_custom = get_custom_classes(env) or not all(map(_is_known, functions))
    return not is_custom and all(is_known_environment(layer) for layer in layers if layer is not None)
