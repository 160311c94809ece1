"""The proxy for a float attribute of the model in a trace: a tensor to torch, and a float to other code."""

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

from torch import Tensor

from sb3_lab.engine.compiler.tracing import UntraceableError
from sb3_lab.engine.compiler.views import map_leaves


def _make_operator(operation: Callable[..., Any], swap: bool = False) -> Any:
    def method(self: TracedFloat, *others: Any) -> Any:
        if not all(isinstance(other, Tensor | Real) for other in others):
            _raise_untraceable()
        operands = (*others, self) if swap else (self, *others)
        result = operation(*_to_tensors(operands))
        if any(isinstance(other, Tensor) for other in others):
            return result
        return TracedFloat(result, operation(*map_leaves(TracedFloat, lambda proxy: proxy._value, operands)))

    return method


def _make_comparison(operation: Callable[..., Tensor]) -> Any:
    return lambda self, other: (
        operation(_to_tensors(self), other) if isinstance(other, Tensor) else _raise_untraceable()
    )


def _raise_untraceable(*_: Any, **__: Any) -> NoReturn:
    raise UntraceableError("it needs the value of one of the model's floats")


class TracedFloat:
    """It is no subclass of ``float``, whose value a function written in C could read unnoticed."""

    def __init__(self, tensor: Tensor, value: Any) -> None:
        self._tensor, self._value = tensor, value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """``isinstance`` reads this."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # what a float lacks, this lacks
        _raise_untraceable()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_to_tensors(args), **_to_tensors(kwargs or {}))

    __add__, __radd__ = _make_operator(operator.add), _make_operator(operator.add, swap=True)
    __sub__, __rsub__ = _make_operator(operator.sub), _make_operator(operator.sub, swap=True)
    __mul__, __rmul__ = _make_operator(operator.mul), _make_operator(operator.mul, swap=True)
    __truediv__, __rtruediv__ = _make_operator(operator.truediv), _make_operator(operator.truediv, swap=True)
    __pow__, __rpow__ = _make_operator(operator.pow), _make_operator(operator.pow, swap=True)
    __neg__, __abs__ = _make_operator(operator.neg), _make_operator(abs)
    __lt__, __le__, __eq__ = _make_comparison(operator.lt), _make_comparison(operator.le), _make_comparison(operator.eq)
    __gt__, __ge__, __ne__ = _make_comparison(operator.gt), _make_comparison(operator.ge), _make_comparison(operator.ne)
    __bool__ = __float__ = __int__ = __hash__ = __repr__ = __format__ = __array__ = _raise_untraceable
    __array_ufunc__ = None  # so that numpy's numbers leave their arithmetic to the methods above


def _to_tensors(value: Any) -> Any:
    return map_leaves(TracedFloat, lambda proxy: proxy._tensor, value)
