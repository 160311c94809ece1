"""Values written as Python, such as ``dict(net_arch=[64, 64], activation_fn=nn.ReLU)``, read without running them."""

import ast
import contextlib
import math
import operator
import re
import reprlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from sb3_lab.errors import UserError

MAX_CHARACTERS = 10_000
MAX_DEPTH = 20
MAX_MAGNITUDE = 1e300

CONSTANTS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "null": None}
_PLAIN_TEXT = re.compile(r"[\w./\\:@~+ -]+")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


def parse_value(text: str) -> Any:
    """Return the data that ``text`` spells. Names such as ``nn.ReLU``, and plain words and paths, stay strings."""
    text = text.strip()
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"A value has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    if re.fullmatch(r"[+-]?\d{1,100}", text):  # Python's syntax refuses leading zeros
        return int(text)
    try:
        return _evaluate_node(_parse_expression(text), depth=0)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
        if _PLAIN_TEXT.fullmatch(text):
            return text
        cause = error if isinstance(error, UserError) else "write a number, word, quoted text, list or dict(...)"
        raise UserError(f"Cannot read {reprlib.repr(text)}: {cause}.") from None


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Read the ``key:value`` words that follow ``-params`` or ``--env-kwargs``."""
    return _build_unique_dict(_parse_pair(pair) for pair in pairs)


def parse_if_string(value: Any) -> Any:
    return parse_value(value) if isinstance(value, str) else value


def _parse_pair(pair: str) -> tuple[str, Any]:
    key, colon, text = pair.partition(":")
    if not (colon and key.strip() and text.strip()):
        raise UserError(f"{reprlib.repr(pair)} is not of the form key:value, as in gamma:0.99.")
    try:
        return key.strip(), parse_value(text)
    except UserError as error:
        raise UserError(f"{reprlib.repr(key)}: {error}") from None


def _parse_expression(text: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # the compiler warns about words such as 1or2
        return ast.parse(text, mode="eval").body


def _evaluate_node(node: ast.expr | None, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise UserError(f"it is nested more than {MAX_DEPTH} deep")
    match node:
        case ast.Constant(value=None | bool() | str()):
            return node.value
        case ast.Constant(value=int() | float()):
            return _require_number(node.value)
        case ast.Name(id=name):
            return CONSTANTS.get(name.lower(), name)
        case ast.Attribute():
            return _get_dotted_name(node)
        case ast.List(elts=items):
            return [_evaluate_node(item, depth + 1) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_evaluate_node(item, depth + 1) for item in items)
        case ast.Dict(keys=keys, values=values):
            return _build_unique_dict(
                (_evaluate_key(k), _evaluate_node(v, depth + 1)) for k, v in zip(keys, values, strict=True)
            )
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(word.arg for word in keywords):
            return _build_unique_dict((word.arg, _evaluate_node(word.value, depth + 1)) for word in keywords)
        case ast.Call(func=ast.Name(id="int"), args=[operand], keywords=[]):
            return int(_require_number(_evaluate_node(operand, depth + 1)))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            return _apply_operator(sign, _evaluate_node(operand, depth + 1))
        case ast.BinOp(op=sign, left=left, right=right) if type(sign) in _OPERATORS:
            return _apply_operator(sign, _evaluate_node(left, depth + 1), _evaluate_node(right, depth + 1))
    raise UserError("settings hold data and class names, and no code is run")


def _evaluate_key(node: ast.expr | None) -> str:
    key = _evaluate_node(node, MAX_DEPTH)
    if not isinstance(key, str):
        raise UserError("the keys of a dict must be text")
    return key


def _get_dotted_name(node: ast.Attribute) -> str:
    name = ast.unparse(node)
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError("settings hold data and class names, and no code is run")
    return name


def _apply_operator(sign: ast.AST, *operands: Any) -> int | float:
    apply = _OPERATORS[type(sign)]
    # Floats overflow at once, where integers would spend hours on 9**9**9.
    _require_number(apply(*(float(_require_number(operand)) for operand in operands)))
    return apply(*operands)


def _require_number(value: Any) -> int | float:
    with contextlib.suppress(OverflowError):
        if type(value) in (int, float) and math.fabs(value) <= MAX_MAGNITUDE:
            return value
    raise UserError("a finite number is needed there")


def _build_unique_dict(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise UserError(f"{reprlib.repr(key)} is given twice")
        mapping[key] = value
    return mapping
