"""The classes that a file may name without being trusted, each only in its role. The specs add their own.

A class belongs here only if no arguments to its constructor can import, unpickle, or touch a path.
"""

from typing import NamedTuple


class Role(NamedTuple):
    base: str
    """What a class in this role must derive from."""
    known: dict[str, str]
    """Module to the names, separated by spaces, of its classes that need no trust."""


_SB3 = "stable_baselines3"
_ACTIVATIONS = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 "
    "RReLU SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
)
_LAYERS = "BatchNorm1d BatchNorm2d Conv1d Conv2d Dropout Flatten GroupNorm LayerNorm Linear RMSNorm"

ROLES = {
    "agent": Role(f"{_SB3}.common.base_class.BaseAlgorithm", {"sb3_contrib.ars.ars": "ARS"}),
    "policy": Role(
        "torch.nn.Module",
        {
            f"{_SB3}.common.policies": "ActorCriticPolicy ActorCriticCnnPolicy MultiInputActorCriticPolicy",
            f"{_SB3}.dqn.policies": "DQNPolicy CnnPolicy MultiInputPolicy",
            f"{_SB3}.td3.policies": "TD3Policy CnnPolicy MultiInputPolicy",
            f"{_SB3}.sac.policies": "SACPolicy CnnPolicy MultiInputPolicy",
            "sb3_contrib.ars.policies": "ARSPolicy ARSLinearPolicy",
            "sb3_contrib.qrdqn.policies": "QRDQNPolicy CnnPolicy MultiInputPolicy",
            "sb3_contrib.common.maskable.policies": (
                "MaskableActorCriticPolicy MaskableActorCriticCnnPolicy MaskableMultiInputActorCriticPolicy"
            ),
        },
    ),
    "features_extractor": Role(
        "torch.nn.Module",
        {
            f"{_SB3}.common.torch_layers": "FlattenExtractor NatureCNN CombinedExtractor",
        },
    ),
    "activation": Role("torch.nn.Module", {"torch.nn": _ACTIVATIONS}),
    "layer": Role("builtins.object", {"torch.nn": f"{_ACTIVATIONS} {_LAYERS}"}),
    "optimizer": Role(
        "torch.optim.Optimizer",
        {
            "torch.optim": "Adadelta Adagrad Adam Adamax AdamW NAdam RAdam RMSprop SGD",
            f"{_SB3}.common.sb2_compat.rmsprop_tf_like": "RMSpropTFLike",
        },
    ),
    "replay_buffer": Role(
        f"{_SB3}.common.buffers.ReplayBuffer",
        {
            "sb3_lab.common.replay.buffer": "ReplayBuffer",
            f"{_SB3}.common.buffers": "ReplayBuffer DictReplayBuffer NStepReplayBuffer",
            _SB3: "HerReplayBuffer",
        },
    ),
    "rollout_buffer": Role(
        f"{_SB3}.common.buffers.RolloutBuffer",
        {
            f"{_SB3}.common.buffers": "RolloutBuffer DictRolloutBuffer",
            "sb3_contrib.common.maskable.buffers": "MaskableRolloutBuffer MaskableDictRolloutBuffer",
        },
    ),
    "noise": Role(
        f"{_SB3}.common.noise.ActionNoise",
        {f"{_SB3}.common.noise": "NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise"},
    ),
    "enum": Role(
        "enum.Enum",
        {
            f"{_SB3}.her.goal_selection_strategy": "GoalSelectionStrategy",
            f"{_SB3}.common.type_aliases": "TrainFrequencyUnit",
        },
    ),
    "env_wrapper": Role(
        "gymnasium.Wrapper",
        {
            "gymnasium.wrappers": (
                "AtariPreprocessing ClipAction ClipReward DelayObservation FilterObservation FlattenObservation "
                "FrameStackObservation GrayscaleObservation MaxAndSkipObservation NormalizeObservation "
                "NormalizeReward RecordEpisodeStatistics RescaleAction RescaleObservation ReshapeObservation "
                "ResizeObservation StickyAction TimeAwareObservation TimeLimit"
            ),
            f"{_SB3}.common.atari_wrappers": (
                "AtariWrapper ClipRewardEnv EpisodicLifeEnv FireResetEnv MaxAndSkipEnv NoopResetEnv StickyActionEnv "
                "WarpFrame"
            ),
            "sb3_contrib.common.wrappers": "TimeFeatureWrapper",
            "sb3_lab.wrappers": "FrameSkip Frames2013",
        },
    ),
    "vec_env_wrapper": Role(
        f"{_SB3}.common.vec_env.VecEnvWrapper",
        {
            f"{_SB3}.common.vec_env": "VecCheckNan VecExtractDictObs VecFrameStack VecNormalize VecTransposeImage",
            "sb3_lab.wrappers": "Blur ClipReward ObservationNoise ShuffleFrames StackDepth TerminationPenalty",
        },
    ),
    "callback": Role(
        f"{_SB3}.common.callbacks.BaseCallback",
        {f"{_SB3}.common.callbacks": "LogEveryNTimesteps StopTrainingOnMaxEpisodes"},
    ),
}

ROLE_OF_SETTING = {
    "policy": "policy",
    "policy_class": "policy",
    "features_extractor_class": "features_extractor",
    "activation_fn": "activation",
    "optimizer_class": "optimizer",
    "replay_buffer_class": "replay_buffer",
    "rollout_buffer_class": "rollout_buffer",
    "env_wrapper": "env_wrapper",
    "vec_env_wrapper": "vec_env_wrapper",
    "callback": "callback",
}
