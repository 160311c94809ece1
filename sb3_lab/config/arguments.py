"""Checking the arguments of a public function against its annotations, as a command's parser checks its flags."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from sb3_lab.config.fields import Count, CountOrZero
from sb3_lab.errors import UserError

WorkerCount = Annotated[Count, Field(le=1024)]
FirstSeed = Annotated[CountOrZero, Field(lt=2**31)]


def validate_arguments[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A wrong argument is a `UserError`. It quotes a number, but no text, which may hold a password."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*arguments: P.args, **kwargs: P.kwargs) -> T:
        call = signature.bind(*arguments, **kwargs)
        for name, value in call.arguments.items():
            adapter = TypeAdapter(signature.parameters[name].annotation)
            try:
                call.arguments[name] = adapter.validate_python(value)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
                got = f", not {value}" if isinstance(value, int | float) else ""
                raise UserError(f"{function.__name__}: {name} {problem}{got}.") from None
        return function(*call.args, **call.kwargs)

    return checked
