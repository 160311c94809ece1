"""Rewrites for graphs that apply one layer many times, such as an unrolled recurrent cell."""

import collections
from typing import NamedTuple

import torch

from sb3_lab.engine.compiler.matmul_code import get_packed_size
from sb3_lab.engine.compiler.steps import Matmul, Pack, Step, TorchCall
from sb3_lab.engine.compiler.tracing import Call
from sb3_lab.engine.compiler.views import Storage, View, collect_views

aten = torch.ops.aten
_MIN_REPETITIONS = 4
_ROW_PADDING = 16  # with a power of two as the row stride, a column would map to a single cache set


class _Term(NamedTuple):
    call_index: int
    left: View
    right: View

    def transpose(self) -> _Term:
        return _Term(self.call_index, self.right.permute((1, 0)), self.left.permute((1, 0)))


class _ProductSum(NamedTuple):
    result: View
    terms: list[_Term]
    addition_indices: list[int]

    def transpose(self) -> _ProductSum:
        return _ProductSum(self.result.permute((1, 0)), [t.transpose() for t in self.terms], self.addition_indices)


def merge_product_sums(calls: list[Call]) -> list[Call]:
    """Replace ``a @ b + c @ d + ...`` by one product of the concatenated factors.

    Autograd accumulates a shared weight's gradient in this form, with a pass over the whole matrix for each term.
    """
    replacements: dict[int, list[Call]] = {}
    for product_sum in _find_product_sums(calls):
        if len(product_sum.terms) < _MIN_REPETITIONS:
            continue
        result, terms, addition_indices = product_sum if product_sum.result.strides[1] == 1 else product_sum.transpose()
        depth, start = sum(term.right.shape[0] for term in terms), 0
        lefts, rights = (
            View.new((depth, size + _ROW_PADDING), result.dtype).narrow(1, 0, size) for size in result.shape
        )
        for call_index, left, right in terms:
            # Copy the factors where the product was, since they may be overwritten later.
            replacements[call_index] = [
                _create_copy(lefts.narrow(0, start, right.shape[0]), left.permute((1, 0))),
                _create_copy(rights.narrow(0, start, right.shape[0]), right),
            ]
            start += right.shape[0]
        replacements |= {index: [] for index in addition_indices}
        replacements[max(addition_indices)] = [Call(aten.mm.default, (lefts.permute((1, 0)), rights), {}, result)]
    return [result for index, call in enumerate(calls) for result in replacements.get(index, [call])]


def _create_copy(target: View, source: View) -> Call:
    return Call(aten.copy_.default, (target, source), {}, target)


def _find_product_sums(calls: list[Call]) -> list[_ProductSum]:
    use_counts = collections.Counter(view.storage for call in calls for view in collect_views((call.args, call.kwargs)))
    sums: dict[Storage, _ProductSum] = {}

    def match_addend(view: object, result: View) -> _ProductSum | None:
        if not (isinstance(view, View) and view.storage in sums and use_counts[view.storage] == 1):
            return None
        addend = sums[view.storage]
        addend = addend if addend.result == view else addend.transpose()
        return addend if addend.result == view and view.shape == result.shape else None

    for index, call in enumerate(calls):
        if call.operator is aten.mm.default and call.results.dtype is torch.float32:
            left, right = call.args
            if 0 < left.size + right.size <= 2 * call.results.size:  # else the copies cost more than the additions
                sums[call.results.storage] = _ProductSum(call.results, [_Term(index, left, right)], [])
        elif call.operator is aten.add.Tensor and not call.kwargs:
            first, second = (match_addend(view, call.results) for view in call.args)
            if first and second:
                del sums[first.result.storage], sums[second.result.storage]
                addition_indices = [*first.addition_indices, *second.addition_indices, index]
                sums[call.results.storage] = _ProductSum(call.results, first.terms + second.terms, addition_indices)
    return list(sums.values())


def pack_shared_matrices(steps: list[Step]) -> list[Step]:
    """Pack a matrix once if several products use it on the right. With few rows, packing dominates a product."""
    versions = collections.Counter[Storage]()
    users: dict[tuple[View, int], dict[int, Matmul]] = collections.defaultdict(dict)
    for index, step in enumerate(steps):
        if isinstance(step, Matmul) and len(step.left.shape) == 2:
            users[step.right, versions[step.right.storage]][index] = step
        versions.update(view.storage for view in step.writes + (step.reads if isinstance(step, TorchCall) else []))
    replacements: dict[int, list[Step]] = {}
    for (matrix, _), products in users.items():
        if len(products) >= _MIN_REPETITIONS:
            packed = View.new((get_packed_size(matrix),), torch.float32)
            replacements |= {index: [product._replace(packed=packed)] for index, product in products.items()}
            replacements[min(products)].insert(0, Pack(packed, matrix))
    return [result for index, step in enumerate(steps) for result in replacements.get(index, [step])]
