"""Finds ranges of a schedule that split into two independent branches, such as the passes of twin critics.

A thread that runs a whole branch keeps its weights and activations in its own cache, and synchronises only once.
"""

import collections
import math
from typing import NamedTuple

from sb3_lab.engine.compiler.matmul_code import count_multiplications
from sb3_lab.engine.compiler.steps import Check, Loop, Matmul, Step, TorchCall
from sb3_lab.engine.compiler.views import Storage, View

_MAX_FORK_STEPS, _MAX_SCHEDULE_STEPS = 96, 1_000  # the search takes time in proportion to their product
# The cost model, in nanoseconds. Splitting one kernel over two threads gains less than half, since data moves.
_FORK_COST, _MULTIPLICATION_COST, _ASSIGNMENT_COST, _SPLIT_FACTOR = 2_000, 0.03, 0.12, 0.8


class Fork(NamedTuple):
    """The indices of the steps of each branch. The second range follows the first."""

    first: range
    second: range


def find_forks(steps: list[Step]) -> tuple[list[Step], list[Fork]]:
    """Return the steps with those of each branch together, and the forks that minimise the estimated time."""
    if len(steps) > _MAX_SCHEDULE_STEPS:
        return steps, []
    costs, dependencies = [_estimate_cost(step) for step in steps], _find_dependencies(steps)
    # For each prefix: its least cost, and the start and components of the fork that ends it, if any.
    best: list[tuple[float, int, list[list[int]]]] = [(0, 0, [])] + [(math.inf, 0, [])] * len(steps)
    for start in range(len(steps)):
        if (serial_cost := best[start][0] + _SPLIT_FACTOR * costs[start]) < best[start + 1][0]:
            best[start + 1] = serial_cost, start, []
        labels: dict[int, int] = {}
        components: dict[int, tuple[float, list[int]]] = {}
        for index in range(start, min(start + _MAX_FORK_STEPS, len(steps))):
            if isinstance(steps[index], TorchCall | Check):
                break
            merged = [components.pop(label) for label in {labels[x] for x in dependencies[index] if x >= start}]
            members = [index, *(member for _, indices in merged for member in indices)]
            components[index] = costs[index] + sum(cost for cost, _ in merged), members
            labels |= dict.fromkeys(members, index)
            branch_cost, branches = _balance_components(list(components.values()))
            if all(branches) and (cost := best[start][0] + branch_cost + _FORK_COST) < best[index + 1][0]:
                best[index + 1] = cost, start, branches
    ordered, forks, end = list(steps), [], len(steps)
    while end:
        _, start, branches = best[end]
        if branches:
            first, second = sorted(
                ([steps[index] for index in sorted(branch)] for branch in branches), key=_get_weight_position
            )
            ordered[start:end] = first + second
            forks.append(Fork(range(start, start + len(first)), range(start + len(first), end)))
        end = start
    return ordered, forks[::-1]


def _estimate_cost(step: Step) -> float:
    if isinstance(step, Matmul):
        return _MULTIPLICATION_COST * count_multiplications(step)
    if isinstance(step, Loop):
        return _ASSIGNMENT_COST * math.prod(step.shape) * (len(step.assignments) + 1)
    return _ASSIGNMENT_COST * sum(view.size for view in step.writes)


def _find_dependencies(steps: list[Step]) -> list[set[int]]:
    """For each step, the earlier ones that write what it accesses, or read what it writes."""
    accesses: dict[Storage, list[tuple[int, View, bool]]] = collections.defaultdict(list)
    dependencies = []
    for index, step in enumerate(steps):
        views = dict.fromkeys(step.reads, False) | dict.fromkeys(step.writes, True)
        dependencies.append(
            {
                earlier_index
                for view, is_written in views.items()
                for earlier_index, earlier_view, was_written in accesses[view.storage]
                if (is_written or was_written) and view.overlaps(earlier_view)
            }
        )
        for view, is_written in views.items():
            accesses[view.storage].append((index, view, is_written))
    return dependencies


def _balance_components(components: list[tuple[float, list[int]]]) -> tuple[float, list[list[int]]]:
    """Deal them to two branches, longest first. Return the longer branch's cost, and each branch's steps."""
    costs, branches = [0.0, 0.0], [list[int](), list[int]()]
    for cost, indices in sorted(components, reverse=True):
        shorter = int(costs[1] < costs[0])
        costs[shorter] += cost
        branches[shorter] += indices
    return max(costs), branches


def _get_weight_position(branch: list[Step]) -> float:
    """Where its weights lie in their vector, from 0 to 1. The optimiser's threads split that vector in order."""
    weights = [step.right for step in branch if isinstance(step, Matmul) and step.right.storage.memory is not None]
    total_size = sum(view.size for view in weights)
    return sum(view.size * view.start / view.storage.nbytes for view in weights) / total_size if weights else 0.5
