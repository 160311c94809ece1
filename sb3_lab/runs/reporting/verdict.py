"""Whether a run learned, and if not, what was measured that may say why."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_lab.config.imports import get_reference
from sb3_lab.config.settings import Config
from sb3_lab.errors import format_count
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import Measure, compute_mean_measure, is_clearly_greater
from sb3_lab.runs.evaluation.probing import Probe, probe
from sb3_lab.runs.evaluation.reference import compute_paired_difference

SATURATED_FRACTION = 0.9  # of the steps, within `BOUND_TOLERANCE` of the range
BOUND_TOLERANCE = 0.02
RARE_FRACTION = 0.02  # of the episodes
MIN_EPISODES = 5
_NO_FINDING = "Its rewards, actions and values show no fault. Train for longer, or search its settings with tune."
_HIDDEN_STATE = "If the reference remembers earlier steps or reads env.unwrapped, add what it uses to the observation."


@dataclass(frozen=True)
class Verdict:
    """The comparison of the ``final`` evaluation with ``random`` play and with the ``reference`` controller.

    ``learned`` is whether its mean return is significantly above random play's or, if that was not scored, not
    significantly below the reference's. If the agent fails against either, ``findings`` has the diagnosis.
    """

    learned: bool
    final: Evaluation
    random: Evaluation | None
    findings: tuple[str, ...] = ()
    reference: Evaluation | None = None

    @property
    def difference(self) -> Measure | None:
        """The paired difference of returns, agent minus reference, as ``value`` and ``ci95``."""
        return compute_paired_difference(self.final, self.reference) if self.reference else None

    def lines(self) -> list[str]:
        lines = []
        if self.random:
            scores = ", ".join(measure.brief for measure in self.random.measures)
            lines.append(f"Random play, over {format_count(len(self.random.returns), 'episode')}: {scores}.")
            if not self.learned:
                degree = "not clearly better" if self.final.mean_return > self.random.mean_return else "no better"
                lines.append(f"The agent is {degree} than random play.")
            elif _wins_by_cost(self.final, self.random):
                lines.append("Random play exceeds max_cost, and the agent does not.")
            elif not self.reference:
                lines.append("The agent outscores random play. Use --reference to compare it with your own controller.")
        if self.reference:
            lines += format_comparison(self.final, self.reference)
        return [*lines, *(f"  - {finding}" for finding in self.findings)]


def format_comparison(evaluation: Evaluation, reference: Evaluation) -> list[str]:
    scores = ", ".join(measure.brief for measure in reference.measures)
    differences = [compute_paired_difference(evaluation, reference)]
    if differences[0].ci95 is None:
        return [
            f"The reference, in the same episode: {scores}.",
            "One episode cannot show which is better. Use evaluate with --episodes, or raise eval_episodes.",
        ]
    relation = {1: "better than", 0: "not clearly different from", -1: "worse than"}[_get_sign(differences[0])]
    remark = ""
    if evaluation.costs is not None and reference.costs is not None:
        differences.append(compute_mean_measure("cost_difference", evaluation.costs - reference.costs))
        remark = {1: " in return, at a higher cost", 0: "", -1: " in return, at a lower cost"}[
            _get_sign(differences[1])
        ]
    return [
        f"The reference, over the same {format_count(len(reference.returns), 'episode')}: {scores}.",
        *(f"Agent minus reference: paired {difference}" for difference in differences),
        f"The agent is {relation} the reference{remark}.",
    ]


def _wins_by_cost(evaluation: Evaluation, baseline: Evaluation | None) -> bool:
    """A return that is earned above ``max_cost`` is no standard for an agent within it."""
    return bool(baseline and baseline.excess_cost and not evaluation.excess_cost)


def _get_sign(difference: Measure) -> int:
    """1 or -1 if the whole interval is on that side of 0, else 0."""
    low, high = difference.ci95 or (difference.value, difference.value)
    return (low > 0) - (high < 0)


def diagnose(
    agent: Any,
    config: Config,
    evaluations: Sequence[Evaluation],
    random: Evaluation | None,
    reference: Evaluation | None,
    training_returns: np.ndarray,
) -> Verdict:
    """The last of ``evaluations`` is of the final agent, and ``reference`` is on the same episodes."""
    final = evaluations[-1]
    has_lost = reference is not None and _get_sign(compute_paired_difference(final, reference)) < 0
    has_lost = has_lost and not _wins_by_cost(final, reference)
    learned = _outscores_random_play(final, random) if random else not has_lost
    learned = learned or _wins_by_cost(final, random)
    findings: tuple[str, ...]
    if learned and not has_lost:
        findings = ()
    elif agent.num_timesteps <= getattr(agent, "learning_starts", 0):
        findings = (f"It never updated: learning_starts is {agent.learning_starts:,} steps. Raise -n, or lower that.",)
    else:
        trajectory = probe(agent, config)
        findings = (
            *_check_regression(evaluations, random),
            *_check_rewards(training_returns),
            *_check_actions(agent, trajectory),
            *_check_values(agent, trajectory),
        ) or (_NO_FINDING,)
        if has_lost and isinstance(get_reference(config), type):
            findings += (_HIDDEN_STATE,)
    return Verdict(learned, final, random, findings, reference)


def _outscores_random_play(final: Evaluation, random: Evaluation) -> bool:
    """A step budget may allow two random episodes, with which a t test rejects almost nothing."""
    is_separated = len(random.returns) < MIN_EPISODES and final.returns.min() > random.returns.max()
    return bool(is_separated) or is_clearly_greater(final.returns, random.returns)


def _check_regression(evaluations: Sequence[Evaluation], random: Evaluation | None) -> Iterator[str]:
    best = max(evaluations, key=lambda evaluation: (-evaluation.excess_cost, evaluation.mean_return))
    beats_random = random is None or best.mean_return > random.returns.max()
    if beats_random and is_clearly_greater(best.returns, evaluations[-1].returns):
        yield (
            f"It had a mean return of {best.mean_return:.2f} at step {best.timesteps:,}, and then got worse. "
            "evaluate --best scores that model. Try a lower learning_rate."
        )


def _check_rewards(returns: np.ndarray) -> Iterator[str]:
    if len(returns) < MIN_EPISODES:
        episodes = "episode" if len(returns) == 1 else "episodes"
        yield f"Only {len(returns)} training {episodes} ended. Train for longer, or lower max_episode_steps."
        return
    values, counts = np.unique(returns, return_counts=True)
    default, others = values[counts.argmax()], len(returns) - counts.max()
    hint = "Reward progress towards the goal, start some episodes near it, or explore for longer."
    if others == 0 and default == 0:
        yield f"No reward was ever seen: all {len(returns):,} training episodes returned 0. {hint}"
    elif others == 0:
        yield f"The return was constant: {default:g} in all {len(returns):,} training episodes. {hint}"
    elif others <= RARE_FRACTION * len(returns):
        yield f"Only {others:,} of {len(returns):,} training episodes returned anything but {default:g}. {hint}"


def _check_actions(agent: Any, trajectory: Probe) -> Iterator[str]:
    space, actions = agent.action_space, trajectory.actions
    if actions.dtype == object:
        return
    if not isinstance(space, spaces.Box):
        if (actions == actions[0]).all():
            yield f"It took the same action in all {len(actions):,} steps that were probed. {_suggest_input_fix(agent)}"
        return
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    fractions = (np.minimum(actions - low, high - actions) <= BOUND_TOLERANCE * (high - low)).mean(axis=0)
    if len(saturated := np.flatnonzero(fractions >= SATURATED_FRACTION)):
        is_in_raw_units = isinstance(agent, OnPolicyAlgorithm) and not agent.policy.squash_output
        is_in_raw_units = is_in_raw_units and not (np.allclose(low, -1) and np.allclose(high, 1))
        yield (
            f"Its actions are saturated: {len(saturated)} of {len(low)} are at a bound in "
            f"{fractions[saturated].mean():.0%} of steps. "
            f"{'Try -params normalize_actions:true.' if is_in_raw_units else _suggest_input_fix(agent)}"
        )


def _suggest_input_fix(agent: Any) -> str:
    """Inputs in raw units are the usual reason why a network's choice does not follow them."""
    if not hasattr(agent.policy, "observation_space"):
        return "Train for longer, or give the table fewer states with bins and columns."
    if not agent.normalize_observations:
        return "Try -params normalize:true, or a lower learning_rate."
    return "Check that the observation holds what the choice depends on, or try a lower learning_rate."


def _check_values(agent: Any, trajectory: Probe) -> Iterator[str]:
    if not len(trajectory.values):
        return
    value, actual = float(trajectory.values.mean()), float(trajectory.returns.mean())
    if abs(value - actual) <= max(abs(value) / 2, abs(actual) / 2, trajectory.returns.std()):
        return
    scaler, is_too_small = agent._vec_normalize_env, abs(value) < abs(actual)
    is_scaled = getattr(agent, "scale_rewards", False) or (scaler is not None and scaler.norm_reward)
    if not is_scaled and (is_too_small or abs(math.log10(abs(actual) or 1)) > 2):
        setting = "scale_rewards" if hasattr(agent, "scale_rewards") else "normalize"
        hint = f"Try -params {setting}:true, or train for longer."
    elif is_too_small:
        hint = "They have not caught up: train for longer."
    else:
        hint = "Train for longer, or lower gamma or learning_rate."
    yield f"Its values are far from its returns: it expects {value:,.4g} and gets {actual:,.4g}, discounted. {hint}"
