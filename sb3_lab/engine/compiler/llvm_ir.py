"""Builds LLVM IR as text, which is several times faster than llvmlite's builder."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

_MANGLED = {"float": "f32", "double": "f64"}


class VectorUnit(NamedTuple):
    """The number of floats in a vector register, and the number of such registers."""

    width: int
    register_count: int


class Part(NamedTuple):
    """The values that tell a kernel which of how many parts to compute, and the most parts worth making."""

    number: str
    total: str
    max_count: int


class Module:
    """With ``allows_threads``, large kernels are emitted so that several threads can each run a part."""

    def __init__(self, vectors: VectorUnit, allows_threads: bool = False) -> None:
        self.vectors, self.allows_threads = vectors, allows_threads
        self.declarations: dict[str, None] = {}
        self._names: dict[tuple[str, str], str] = {}
        # By the structure of a step, so that a repeated one is emitted once.
        self.kernel_names: dict[Hashable, str] = {}
        self.max_part_counts: dict[str, int] = {}  # of the kernels that take a part's index and the part count

    def define(self, function: Function) -> str:
        """Return its name. Equal functions, such as those of twin networks, are compiled once."""
        bit_count = 32 * self.vectors.width
        attributes = f'noinline nounwind "min-legal-vector-width"="{bit_count}"'
        lines = "\n".join([*function.variables, *function.lines])
        ret = "ret i32 0" if function.returns_status else "ret void"
        text = f"({', '.join(function.parameters)}) {attributes} {{\nstart:\n{lines}\n{ret}\n}}"
        return_type = "i32" if function.returns_status else "void"
        name = self._names.setdefault((return_type, text), f"f{len(self._names)}")
        if function.part:
            self.max_part_counts[name] = function.part.max_count
        return name

    def __str__(self) -> str:
        definitions = (f"define {return_type} @{name}{text}" for (return_type, text), name in self._names.items())
        return "\n".join([*self.declarations, *definitions])


class Function:
    """Values are named by strings. ``lanes`` is the width of the vectors that it works on."""

    def __init__(self, module: Module, lanes: int | None = None, returns_status: bool = False) -> None:
        self.returns_status = returns_status
        self.module, self.lanes = module, lanes or module.vectors.width
        self.parameters: list[str] = []
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.part: Part | None = None
        self._numbers, self._entries = itertools.count(), itertools.count()

    def add_parameter(self, type_name: str) -> str:
        self.parameters.append(f"{type_name} %p{len(self.parameters)}")
        return f"%p{len(self.parameters) - 1}"

    def add_part_parameters(self, max_count: int) -> bool:
        """Let up to ``max_count`` threads share this kernel, if the module allows it. Call it after the table's."""
        if self.module.allows_threads and max_count > 1:
            self.part = Part(self.add_parameter("i64"), self.add_parameter("i64"), max_count)
        return self.part is not None

    def load_next_address(self) -> str:
        """The next entry of a table of addresses, which is then the only parameter."""
        table = "%p0" if self.parameters else self.add_parameter("ptr")
        return self.emit(f"load ptr, ptr {self.emit_address('ptr', table, (next(self._entries), 1))}")

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def add_variable(self, type_name: str, initial_value: str) -> Variable:
        variable = Variable(self, type_name, f"%v{next(self._numbers)}")
        self.variables.append(f"{variable.address} = alloca {type_name}")
        variable.set(initial_value)
        return variable

    def call(self, name: str, *arguments: str) -> None:
        self.lines.append(f"call void @{name}({', '.join(arguments)})")

    def return_if(self, condition: str, status: int) -> None:
        label = f"b{next(self._numbers)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.else", f"{label}:"]
        self.lines += [f"ret i32 {status}", f"{label}.else:"]

    def emit_intrinsic(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        self.module.declarations[
            f"declare {result} @llvm.{name}({', '.join(type_name for type_name, _ in arguments)})"
        ] = None
        call = f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.emit(call)
        self.lines.append(call)
        return ""

    @contextlib.contextmanager
    def emit_loop(self, end: int, step: int = 1) -> Iterator[str]:
        """From 0 to below ``end``, and at least once."""
        if end <= step:
            yield "0"
            return
        counter, label = self.add_variable("i64", "0"), f"b{next(self._numbers)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        yield (index := counter.get())
        counter.set(next_index := self.emit(f"add nuw nsw i64 {index}, {step}"))
        continues = self.emit(f"icmp ult i64 {next_index}, {end}")
        self.lines += [f"br i1 {continues}, label %{label}, label %{label}.end", f"{label}.end:"]

    @contextlib.contextmanager
    def _emit_range(self, start: str, end: str, step: int) -> Iterator[str]:
        counter, label = self.add_variable("i64", start), f"b{next(self._numbers)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        continues = self.emit(f"icmp ult i64 {(index := counter.get())}, {end}")
        self.lines += [f"br i1 {continues}, label %{label}.body, label %{label}.end", f"{label}.body:"]
        yield index
        counter.set(self.emit(f"add nuw nsw i64 {index}, {step}"))
        self.lines += [f"br label %{label}", f"{label}.end:"]

    def _get_part_bounds(self, size: int, block: int) -> tuple[str, str]:
        """The range of this part in an axis of ``size``, in multiples of ``block``. The last may end past ``size``."""
        assert self.part
        numbers = self.part.number, self.emit(f"add i64 {self.part.number}, 1")
        products = [self.emit(f"mul i64 {number}, {-(-size // block)}") for number in numbers]
        start, end = (self.emit_offset((self.emit(f"udiv i64 {x}, {self.part.total}"), block)) for x in products)
        return start, end

    @contextlib.contextmanager
    def emit_loops(self, sizes: Iterable[int], split_axis: int | None = None) -> Iterator[list[str]]:
        """Along ``split_axis``, only this part's range is visited."""
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(
                    self._emit_range(*self._get_part_bounds(size, 1), 1) if axis == split_axis else self.emit_loop(size)
                )
                for axis, size in enumerate(sizes)
            ]

    def iterate_blocks(self, size: int, block: int, is_split: bool = False) -> Iterator[tuple[str, int]]:
        """The start and length of each block: a loop over the full blocks, then the remainder.

        With ``is_split``, only the blocks of this part are visited.
        """
        full_size = size - size % block
        if is_split:
            start, end = self._get_part_bounds(size, block)
            full_end = self.emit_intrinsic("i64", "umin.i64", ("i64", end), ("i64", str(full_size)))
            with self._emit_range(start, full_end, block) as index:
                yield index, block
        elif full_size:
            with self.emit_loop(full_size, block) as index:
                yield index, block
        if size % block:
            with self._emit_range(str(full_size), end, block) if is_split else contextlib.nullcontext():
                yield str(full_size), size % block

    def emit_offset(self, *terms: tuple[int | str, int | str]) -> str:
        """The sum of these products."""
        result = "0"
        for index, stride in terms:
            if "0" not in (str(index), str(stride)):
                term = str(index) if stride == 1 else self.emit(f"mul nsw i64 {index}, {stride}")
                result = term if result == "0" else self.emit(f"add nsw i64 {result}, {term}")
        return result

    def emit_address(self, element: str, base: str, *terms: tuple[int | str, int | str]) -> str:
        offset = self.emit_offset(*terms)
        return base if offset == "0" else self.emit(f"getelementptr {element}, ptr {base}, i64 {offset}")

    def get_vector_type(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def get_suffix(self, element: str) -> str:
        """The suffix of an intrinsic's name for vectors of ``element``."""
        return f"v{self.lanes}{_MANGLED.get(element, element)}"

    def format_constants(self, element: str, values: Iterable[object]) -> str:
        return f"<{', '.join(f'{element} {value}' for value in values)}>"

    def make_prefix_mask(self, count: int) -> str | None:
        """A mask, or ``None`` for all lanes."""
        lanes = (int(lane < count) for lane in range(self.lanes))
        return None if count >= self.lanes else self.format_constants("i1", lanes)

    def shuffle(self, element: str, first: str, second: str, lanes: Iterable[int]) -> str:
        type_name, order = self.get_vector_type(element), self.format_constants("i32", lanes)
        return self.emit(
            f"shufflevector {type_name} {first}, {type_name} {second}, {self.get_vector_type('i32')} {order}"
        )

    def broadcast(self, element: str, scalar: str) -> str:
        type_name = self.get_vector_type(element)
        first = self.emit(f"insertelement {type_name} poison, {element} {scalar}, i32 0")
        return self.emit(
            f"shufflevector {type_name} {first}, {type_name} poison, {self.get_vector_type('i32')} zeroinitializer"
        )

    def load(self, element: str, address: str, mask: str | None = None, stride: int = 1) -> str:
        """Lanes outside ``mask`` are 0, and their memory is not touched."""
        type_name = self.get_vector_type(element)
        if stride == 0:
            return self.broadcast(element, self.emit(f"load {element}, ptr {address}, align 1"))
        if stride == 1 and mask is None:
            return self.emit(f"load {type_name}, ptr {address}, align 1")
        name, arguments = self._get_masked_intrinsic(("load", "gather"), element, address, mask, stride)
        return self.emit_intrinsic(type_name, name, *arguments, (type_name, "zeroinitializer"))

    def store(self, element: str, value: str, address: str, mask: str | None = None, stride: int = 1) -> None:
        type_name = self.get_vector_type(element)
        if stride == 1 and mask is None:
            self.lines.append(f"store {type_name} {value}, ptr {address}, align 1")
        else:
            name, arguments = self._get_masked_intrinsic(("store", "scatter"), element, address, mask, stride)
            self.emit_intrinsic("void", name, (type_name, value), *arguments)

    def store_prefix(self, element: str, value: str, address: str, count: int) -> None:
        """Store the first ``count`` lanes. Without AVX-512, a few narrow stores are faster than a masked one.

        Fused loops do not use this: it changes which multiplications LLVM contracts, and hence a seed's results.
        """
        if count >= self.lanes or self.module.vectors.width >= 16:
            self.store(element, value, address, self.make_prefix_mask(count))
            return
        type_name, order = self.get_vector_type(element), self.format_constants("i32", range(count))
        prefix = self.emit(f"shufflevector {type_name} {value}, {type_name} poison, <{count} x i32> {order}")
        self.lines.append(f"store <{count} x {element}> {prefix}, ptr {address}, align 1")

    def _get_masked_intrinsic(
        self, names: tuple[str, str], element: str, address: str, mask: str | None, stride: int
    ) -> tuple[str, list[tuple[str, str]]]:
        rest = [("i32", "1"), (self.get_vector_type("i1"), mask or "splat (i1 1)")]
        if stride == 1:
            return f"masked.{names[0]}.{self.get_suffix(element)}.p0", [("ptr", address), *rest]
        offsets = self.format_constants("i64", (lane * stride for lane in range(self.lanes)))
        addresses = self.emit(f"getelementptr {element}, ptr {address}, {self.get_vector_type('i64')} {offsets}")
        return f"masked.{names[1]}.{self.get_suffix(element)}.{self.get_suffix('p0')}", [
            (self.get_vector_type("ptr"), addresses),
            *rest,
        ]


class Variable(NamedTuple):
    """A stack slot, which LLVM promotes to a register."""

    function: Function
    type_name: str
    address: str

    def get(self) -> str:
        return self.function.emit(f"load {self.type_name}, ptr {self.address}")

    def set(self, value: str) -> None:
        self.function.lines.append(f"store {self.type_name} {value}, ptr {self.address}")
