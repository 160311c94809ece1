"""Emits the matmul kernel (Goto and van de Geijn 2008).

A strip of the right matrix's columns is packed into a panel that stays in the cache. A few rows of the left matrix at a
time are multiplied with it, into a tile of the result that stays in registers.
"""

import functools
import math

from sb3_lab.engine.compiler.llvm_ir import Function, Module
from sb3_lab.engine.compiler.steps import Matmul, Pack
from sb3_lab.engine.compiler.thread_code import MAX_THREADS
from sb3_lab.engine.compiler.views import View

_PANEL_DEPTH, _MAX_TILE_ROWS = 256, 12
_MAX_TILE_COLUMNS = 64  # four vectors of AVX-512
_MIN_PART_MULTIPLICATIONS = 32_768
_MIN_PART_ROWS = 32  # each thread packs its own panels, which takes as long as some eight rows


def count_multiplications(product: Matmul) -> int:
    return product.target.size * math.prod(product.left.shape[len(product.target.shape) - 1 :])


def get_panel_size(product: Matmul) -> int:
    """In bytes, for one thread."""
    k = math.prod(product.left.shape[len(product.target.shape) :])
    return (max(k, _PANEL_DEPTH) + 16) * _MAX_TILE_COLUMNS * 4  # the transpose kernel writes full squares


def get_packed_size(matrix: View) -> int:
    depth, columns = matrix.shape
    return (depth * math.ceil(columns / _MAX_TILE_COLUMNS) + 16) * _MAX_TILE_COLUMNS


def _get_strip_width(module: Module) -> int:
    return module.vectors.register_count // 8 * module.vectors.width


def emit_pack(module: Module, pack: Pack) -> str:
    """The kernel takes the addresses of the target and the source. It writes one full-depth panel for each strip."""
    function, (depth, columns), strides = Function(module), pack.source.shape, pack.source.strides
    target, source = function.load_next_address(), function.load_next_address()
    for column, strip in function.iterate_blocks(columns, _get_strip_width(module)):
        panel, corner = (
            function.emit_address("float", target, (column, depth)),
            function.emit_address("float", source, (column, strides[1])),
        )
        _fill_panel(function, panel, corner, (depth, strip), strides)
    return module.define(function)


def emit_matmul(module: Module, product: Matmul) -> str:
    """The kernel takes the addresses of the target, the left and right matrices, the bias if any, and the panel."""
    key = product.is_paired, *(view and (view.shape, view.strides) for view in product[1:])
    if key not in module.kernel_names:
        module.kernel_names[key] = _emit_matmul(module, product)
    return module.kernel_names[key]


def _emit_matmul(module: Module, product: Matmul) -> str:
    function, (width, register_count) = Function(module), module.vectors
    target, left, right = (function.load_next_address() for _ in range(3))
    bias, panel = function.load_next_address() if product.bias else "@zeros", function.load_next_address()
    module.declarations[f"@zeros = private constant [{_MAX_TILE_COLUMNS} x float] zeroinitializer"] = None
    (*outer_rows, rows, columns), at = product.target.shape, functools.partial(function.emit_address, "float")
    axis = len(outer_rows)  # a tile's rows lie along it, and the axes that are summed over follow
    depth, *inner_depths = product.left.shape[axis + 1 :]
    k_size = math.prod(inner_depths)
    bias_strides = product.bias.strides if product.bias else [0] * len(product.target.shape)
    split_axis = _select_split_axis(function, product)
    if function.part:
        panel = function.emit_address("i8", panel, (function.part.number, get_panel_size(product)))
    for column, strip in function.iterate_blocks(columns, _get_strip_width(module), split_axis == axis + 1):
        max_rows = min(register_count * 3 // 4 // math.ceil(strip / width), _MAX_TILE_ROWS)
        for k, k_count in function.iterate_blocks(depth, max(_PANEL_DEPTH // k_size, 1)):
            if product.packed:
                panel = at(right, (column, depth), (k, math.ceil(strip / width) * width))
            else:
                corner = at(right, (k, k_size * product.right.strides[0]), (column, product.right.strides[1]))
                _fill_panel(function, panel, corner, (k_count * k_size, strip), product.right.strides)
            is_first, stride = function.emit(f"icmp eq i64 {k}, 0"), product.target.strides[axis]
            start_stride = function.emit(f"select i1 {is_first}, i64 {bias_strides[axis]}, i64 {stride}")
            with function.emit_loops(outer_rows, split_axis) as outer:
                tile_rows = math.ceil(rows / math.ceil(rows / max_rows))
                for row, height in function.iterate_blocks(rows, tile_rows, split_axis == axis):
                    tile = at(target, *zip((*outer, row, column), product.target.strides, strict=True))
                    first = at(bias, *zip((*outer, row, column), bias_strides, strict=True))
                    start = function.emit(f"select i1 {is_first}, ptr {first}, ptr {tile}")
                    factors = at(left, *zip((*outer, row, k), product.left.strides, strict=False))
                    left_tile = product.left.as_strided((height, k_count, *inner_depths), product.left.strides[axis:])
                    addresses = (f"ptr {value}" for value in (tile, start, factors, panel))
                    name = _emit_tile(module, left_tile, strip, product.is_paired)
                    function.call(name, *addresses, f"i64 {stride}", f"i64 {start_stride}")
    return module.define(function)


def _select_split_axis(function: Function, product: Matmul) -> int | None:
    """Threads keep to their rows of the batch, which are in their caches. With few rows they split the columns."""
    first_size, *_, columns = shape = product.target.shape
    row_parts = min(product.target.size // columns // _MIN_PART_ROWS, first_size)
    column_parts = math.ceil(columns / _get_strip_width(function.module))
    if row_parts < min(column_parts, 4) and product.target.is_disjoint_along(len(shape) - 1):
        axis, count = len(shape) - 1, column_parts
    else:
        axis, count = 0, row_parts if product.target.is_disjoint_along(0) else 1
    count = min(count, count_multiplications(product) // _MIN_PART_MULTIPLICATIONS, MAX_THREADS)
    return axis if function.add_part_parameters(count) else None


def _make_masks(function: Function, columns: int) -> dict[int, str | None]:
    """The first column of each vector in a row, with its mask."""
    return {start: function.make_prefix_mask(columns - start) for start in range(0, columns, function.lanes)}


def _emit_tile(module: Module, left_tile: View, columns: int, is_paired: bool) -> str:
    """``target = start + part @ panel``, where ``part`` gives the layout of the left matrix's rows."""
    function, add_product = Function(module), _add_products_of_pairs if is_paired else _add_product
    target, start, left, panel = (function.add_parameter("ptr") for _ in range(4))
    target_stride, start_stride = (function.add_parameter("i64") for _ in range(2))
    (rows, *depths), masks, at = (
        left_tile.shape,
        _make_masks(function, columns),
        functools.partial(function.emit_address, "float"),
    )
    sums = {
        (row, column): function.add_variable(
            function.get_vector_type("float"), function.load("float", at(start, (row, start_stride), (column, 1)), mask)
        )
        for row in range(rows)
        for column, mask in masks.items()
    }
    panel_strides = View.new((*depths, len(masks) * function.lanes), left_tile.dtype).strides
    with function.emit_loops(depths) as k_count:
        panel_row = at(panel, *zip(k_count, panel_strides, strict=False))
        factors = at(left, *zip(k_count, left_tile.strides[1:], strict=True))
        rights = {column: function.load("float", at(panel_row, (column, 1))) for column in masks}
        for row in range(rows):
            factor = function.load("float", at(factors, (row * left_tile.strides[0], 1)), stride=0)
            for column, right in rights.items():
                sums[row, column].set(add_product(function, sums[row, column].get(), factor, right))
    for (row, column), variable in sums.items():
        function.store_prefix("float", variable.get(), at(target, (row, target_stride), (column, 1)), columns - column)
    return module.define(function)


def _add_product(function: Function, accumulator: str, *factors: str) -> str:
    floats = function.get_vector_type("float")
    return function.emit_intrinsic(
        floats, f"fmuladd.{function.get_suffix('float')}", *((floats, x) for x in (*factors, accumulator))
    )


def _add_products_of_pairs(function: Function, accumulator: str, *factors: str) -> str:
    floats, halves = function.get_vector_type("float"), f"<{2 * function.lanes} x bfloat>"
    pairs = [(halves, function.emit(f"bitcast {floats} {factor} to {halves}")) for factor in factors]
    return function.emit_intrinsic(floats, "x86.avx512bf16.dpbf16ps.512", (floats, accumulator), *pairs)


def _fill_panel(function: Function, panel: str, source: str, shape: tuple[int, int], strides: tuple[int, ...]) -> None:
    (depth, columns), width, at = shape, function.lanes, functools.partial(function.emit_address, "float")
    masks = _make_masks(function, columns)
    panel_stride = len(masks) * width
    if strides[1] == 1:
        with function.emit_loop(depth) as k:
            for column, mask in masks.items():
                values = function.load("float", at(source, (k, strides[0]), (column, 1)), mask)
                function.store("float", values, at(panel, (k, panel_stride), (column, 1)))
        return
    for first, count in function.iterate_blocks(columns, width):
        for k, k_count in function.iterate_blocks(depth, width):
            addresses = at(panel, (k, panel_stride), (first, 1)), at(source, (k, 1), (first, strides[1]))
            numbers = panel_stride, strides[1], count - 1, k_count
            arguments = *(f"ptr {value}" for value in addresses), *(f"i64 {value}" for value in numbers)
            function.call(_emit_transpose(function.module, count == k_count == width), *arguments)


def _emit_transpose(module: Module, is_full: bool) -> str:
    """It writes a square of vectors. At an edge, the last row replaces the missing ones."""
    function, width = Function(module), module.vectors.width
    target, source = (function.add_parameter("ptr") for _ in range(2))
    target_stride, source_stride, last_row, length = (function.add_parameter("i64") for _ in range(4))
    rows: list[int] | list[str] = list(range(width))
    mask = None
    if not is_full:
        rows = [function.emit_intrinsic("i64", "umin.i64", ("i64", str(row)), ("i64", last_row)) for row in rows]
        lanes, lengths = function.format_constants("i64", range(width)), function.broadcast("i64", length)
        mask = function.emit(f"icmp ult {function.get_vector_type('i64')} {lanes}, {lengths}")
    vectors = [
        function.load("float", function.emit_address("float", source, (row, source_stride)), mask) for row in rows
    ]
    half = width // 2
    for _ in range(half.bit_length()):  # that many perfect shuffles make a transposition
        vectors = [
            function.shuffle("float", first, second, (start + n // 2 + n % 2 * width for n in range(width)))
            for first, second in zip(vectors[:half], vectors[half:], strict=True)
            for start in (0, half)
        ]
    for row, vector in enumerate(vectors):
        function.store("float", vector, function.emit_address("float", target, (row, target_stride)))
    return module.define(function)
