"""Emits the kernel of an `IndexedCopy`."""

from collections.abc import Iterator

from sb3_lab.engine.compiler.llvm_ir import Function, Module
from sb3_lab.engine.compiler.steps import IndexedCopy, IndexMode
from sb3_lab.engine.compiler.vector_code import get_memory_type

_UNROLL_COUNT = 8  # copying one element takes fewer instructions than a loop's bookkeeping


def _iterate_unrolled(function: Function, shape: tuple[int, ...], unroll_count: int) -> Iterator[list[str]]:
    with function.emit_loops(shape[:-1]) as outer:
        for start, count in function.iterate_blocks(shape[-1], unroll_count):
            yield from ([*outer, function.emit_offset((start, 1), (offset, 1))] for offset in range(count))


def emit_indexed_copy(module: Module, step: IndexedCopy) -> str:
    """The kernel takes the addresses of the target, the source and the index. It copies whole rows with vectors."""
    shape, is_gather = step.indices.shape, step.mode is IndexMode.GATHER
    is_row = step.indices.strides[-1] == 0 and step.target.strides[-1] == step.source.strides[-1] == 1
    row_size = shape[-1] if is_row and step.axis != len(shape) - 1 else 1
    function = Function(module, min(module.vectors.width, 1 << (row_size - 1).bit_length()))
    target, source, indices = (function.load_next_address() for _ in range(3))
    element, index_type = get_memory_type(step.target.dtype), get_memory_type(step.indices.dtype)
    for counters in _iterate_unrolled(function, *((shape[:-1], 1) if row_size > 1 else (shape, _UNROLL_COUNT))):
        index_address = function.emit_address(index_type, indices, *zip(counters, step.indices.strides, strict=False))
        index = function.emit(f"load {index_type}, ptr {index_address}, align 1")
        index = index if index_type == "i64" else function.emit(f"sext {index_type} {index} to i64")
        indexed = [*counters[: step.axis], index, *counters[step.axis + 1 :]]
        target_terms = list(zip(counters if is_gather else indexed, step.target.strides, strict=False))
        source_terms = list(zip(indexed if is_gather else counters, step.source.strides, strict=False))
        for start, count in function.iterate_blocks(row_size, function.lanes):
            mask = function.make_prefix_mask(count)
            address = function.emit_address(element, target, *target_terms, (start, 1))
            value = function.load(element, function.emit_address(element, source, *source_terms, (start, 1)), mask)
            if step.mode is IndexMode.SCATTER_ADD:
                instruction, previous = "fadd" if element == "float" else "add", function.load(element, address, mask)
                value = function.emit(f"{instruction} {function.get_vector_type(element)} {previous}, {value}")
            function.store_prefix(element, value, address, count)
    return module.define(function)
