"""Fast games and learners for Stable-Baselines3. Importing this package registers the environments."""

import importlib
from typing import TYPE_CHECKING, Any

import sb3_lab_envs  # noqa: F401
from sb3_lab.common.utils.release import RELEASE

if TYPE_CHECKING:
    from sb3_lab.algorithms.base.continuous import ContinuousLearner as ContinuousLearner
    from sb3_lab.algorithms.base.learner import Learner as Learner
    from sb3_lab.algorithms.base.off_policy import OffPolicyLearner as OffPolicyLearner
    from sb3_lab.algorithms.baselines.exact import exact_score as exact_score
    from sb3_lab.algorithms.baselines.random_agent import RandomAgent as RandomAgent
    from sb3_lab.algorithms.baselines.table_agent import TableAgent as TableAgent
    from sb3_lab.algorithms.baselines.tabular import TabularQ as TabularQ
    from sb3_lab.algorithms.baselines.value_iteration import ValueIteration as ValueIteration
    from sb3_lab.algorithms.offline.estimate import estimate_return as estimate_return
    from sb3_lab.algorithms.selfplay.self_play import SelfPlayDQN as SelfPlayDQN
    from sb3_lab.algorithms.selfplay.turn_based import TurnBasedEnv as TurnBasedEnv
    from sb3_lab.common.envs.vec_env import make_vec_env as make_vec_env
    from sb3_lab.common.evaluation import EvalCallback as EvalCallback
    from sb3_lab.common.evaluation import evaluate_policy as evaluate_policy
    from sb3_lab.common.replay.buffer import ReplayBuffer as ReplayBuffer
    from sb3_lab.common.replay.sum_tree import SumTree as SumTree
    from sb3_lab.config.presets import preset as preset
    from sb3_lab.config.settings import Config as Config
    from sb3_lab.ddpg.ddpg import DDPG as DDPG
    from sb3_lab.dqn.dqn import DQN as DQN
    from sb3_lab.engine.batch import Batch as Batch
    from sb3_lab.engine.batch import BatchField as BatchField
    from sb3_lab.engine.inference import InferenceSpec as InferenceSpec
    from sb3_lab.engine.updater import UpdateStep as UpdateStep
    from sb3_lab.errors import DivergenceError as DivergenceError
    from sb3_lab.errors import UserError as UserError
    from sb3_lab.games.labyrinth.opponents import labyrinth_player as labyrinth_player
    from sb3_lab.ppo.ppo import PPO as PPO
    from sb3_lab.ppo.ppo import MaskablePPO as MaskablePPO
    from sb3_lab.ppo.ppo import PPOLearner as PPOLearner
    from sb3_lab.ppo.ppo import RecurrentPPO as RecurrentPPO
    from sb3_lab.registry import AlgorithmSpec as AlgorithmSpec
    from sb3_lab.registry import GameSpec as GameSpec
    from sb3_lab.registry import MeasureSpec as MeasureSpec
    from sb3_lab.registry import register as register
    from sb3_lab.runs.directory.loading import load as load
    from sb3_lab.runs.directory.loading import pretrained as pretrained
    from sb3_lab.runs.evaluation.evaluations import Evaluation as Evaluation
    from sb3_lab.runs.exporters.exporter import export_agent as export_agent
    from sb3_lab.runs.factory.building import build as build
    from sb3_lab.runs.reporting.verdict import Verdict as Verdict
    from sb3_lab.runs.training.outcome import Outcome as Outcome
    from sb3_lab.runs.training.resuming import resume_run as resume_run
    from sb3_lab.runs.training.training import train_run as train_run
    from sb3_lab.sac.sac import SAC as SAC
    from sb3_lab.storage.agent import SafeAgent as SafeAgent
    from sb3_lab.storage.datasets import read_dataset as read_dataset
    from sb3_lab.studies.comparison.compare_runs import compare_runs as compare_runs
    from sb3_lab.studies.comparison.report import Comparison as Comparison
    from sb3_lab.studies.comparison.report import Row as Row
    from sb3_lab.studies.tuning.files import TrialRow as TrialRow
    from sb3_lab.studies.tuning.results import StudyResult as StudyResult
    from sb3_lab.studies.tuning.tune_run import tune_run as tune_run
    from sb3_lab.td3.td3 import TD3 as TD3

__version__ = RELEASE

# Imported on first use, because torch and numba take seconds to load.
_NAMES_BY_MODULE = {
    "algorithms.base.continuous": "ContinuousLearner",
    "algorithms.base.learner": "Learner",
    "algorithms.base.off_policy": "OffPolicyLearner",
    "algorithms.baselines.exact": "exact_score",
    "algorithms.baselines.random_agent": "RandomAgent",
    "algorithms.baselines.table_agent": "TableAgent",
    "algorithms.baselines.tabular": "TabularQ",
    "algorithms.baselines.value_iteration": "ValueIteration",
    "algorithms.offline.estimate": "estimate_return",
    "algorithms.selfplay.self_play": "SelfPlayDQN",
    "algorithms.selfplay.turn_based": "TurnBasedEnv",
    "common.envs.vec_env": "make_vec_env",
    "common.evaluation": "EvalCallback evaluate_policy",
    "common.replay.buffer": "ReplayBuffer",
    "common.replay.sum_tree": "SumTree",
    "config.presets": "preset",
    "config.settings": "Config",
    "ddpg.ddpg": "DDPG",
    "dqn.dqn": "DQN",
    "engine.batch": "Batch BatchField",
    "engine.inference": "InferenceSpec",
    "engine.updater": "UpdateStep",
    "errors": "UserError DivergenceError",
    "games.labyrinth.opponents": "labyrinth_player",
    "ppo.ppo": "PPOLearner PPO MaskablePPO RecurrentPPO",
    "registry": "AlgorithmSpec GameSpec MeasureSpec register",
    "runs.directory.loading": "load pretrained",
    "runs.evaluation.evaluations": "Evaluation",
    "runs.exporters.exporter": "export_agent",
    "runs.factory.building": "build",
    "runs.reporting.verdict": "Verdict",
    "runs.training.outcome": "Outcome",
    "runs.training.resuming": "resume_run",
    "runs.training.training": "train_run",
    "sac.sac": "SAC",
    "storage.agent": "SafeAgent",
    "storage.datasets": "read_dataset",
    "studies.comparison.compare_runs": "compare_runs",
    "studies.comparison.report": "Comparison Row",
    "studies.tuning.files": "TrialRow",
    "studies.tuning.results": "StudyResult",
    "studies.tuning.tune_run": "tune_run",
    "td3.td3": "TD3",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sb3_lab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sb3_lab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
