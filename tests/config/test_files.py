import codecs

import pytest

from sb3_lab import preset
from sb3_lab.config.saved import read_config, write_config
from sb3_lab.errors import UserError
from sb3_lab.registry import get_algorithm_names

CLEAN = "FrozenLake-v1:\n  n_timesteps: 100000\n  learning_rate: 0.0001\n  env_kwargs:\n    is_slippery: false\n"


def test_rl_zoos_spellings_are_understood(write):
    path = write("""
        Acrobot-v1: &shared
          n_timesteps: !!float 1e5
          learning_rate: lin_7e-4
          gamma: 0.5
          train_freq: [1, "episode"]
          policy_kwargs: "dict(net_arch=[64, 32],
                               activation_fn=nn.ReLU)"
          normalize: "{'norm_obs': True, 'norm_reward': False}"
        CartPole-v1:
          gamma: 0.9
          <<: *shared
    """)
    config = preset("dqn", "CartPole-v1", conf=path)
    assert (config.n_timesteps, config.gamma, config.learning_rate) == (100_000, 0.9, "lin_0.0007")
    assert config.train_freq == (1, "episode")
    assert config.policy_kwargs == {"net_arch": [64, 32], "activation_fn": "nn.ReLU"}
    assert (config.normalize.norm_obs, config.normalize.norm_reward) == (True, False)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("100000", "1e5").replace("0.0001", "1e-4"),
        CLEAN.replace("100000", "'100_000'").replace("0.0001", '"1E-4"'),
        CLEAN.replace("false", "No"),
        CLEAN.replace("FrozenLake", "frozenlake") + "default:\n  gamma: 0.1\n",
        "---\n# note\n\n" + CLEAN.replace("\n", "  \n\n"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, content):
    clean = preset("dqn", "FrozenLake-v1", conf=write(CLEAN))
    assert preset("dqn", "FrozenLake-v1", conf=write(content)) == clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gamma: 9.9", "gamma should be less than or equal to 1, not 9.9"),
        ("gamma: .nan", "gamma should be"),
        ("gamma: true", "gamma should be a number"),
        ("gamma: 0,99", "gamma should be a valid number"),
        ("batch_size: 32.5", "batch_size should be a valid integer"),
        ("learning_rate: cos_0.001", "learning_rate should be a positive number, or lin_0.001"),
        ("learning_rate: lin_-1", "learning_rate should be a positive number"),
        ("n_envs: 4", "'n_envs' is also set on line 2"),
        ("gama: 0.9", "no setting 'gama'. Did you mean 'gamma'"),
        ("normalize: {norm_ob: true}", "Did you mean 'norm_obs'"),
        ("policy_kwargs: dict(net_arch=[0])", "net_arch should be layer widths"),
        ("policy_kwargs: dict(a=print(1))", "no code is run"),
        ("train_freq: [1, episode]", "only with n_envs: 1"),
        ("v_min: 20\n  v_max: 10", "should be below v_max"),
        ("tau: !!float high", "'high' is not a valid float"),
        ("tau: !!python/object/apply:os.getcwd []", "python/object/apply"),
        ("tau: *nowhere", "undefined alias"),
        ("\ttau: 1", "not valid YAML"),
        ("tau: " + "[" * 5000, "nested more than 20 deep"),
        ("tau: &loop [*loop]", "nested more than 20 deep"),
        ("algo: ppo", "these settings are for ppo"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_file_and_line(write, line, cause):
    path = write(f"CartPole-v1:\n  n_envs: 2\n  {line}\n".encode())
    with pytest.raises(UserError, match=cause) as error:
        preset("dqn", "CartPole-v1", conf=path)
    assert str(error.value).startswith(f"{path}, line 3: ")
    assert "\n" not in str(error.value)


def test_a_mistake_in_a_merged_entry_points_at_where_it_is_written(write):
    with pytest.raises(UserError, match="line 2: gamma"):
        preset("dqn", "CartPole-v1", conf=write("base: &base\n  gamma: 2\nCartPole-v1:\n  <<: *base\n"))


def multiplying(form):
    levels = [f"  a{n + 1}: &a{n + 1} {form.replace('X', ', '.join([f'*a{n}'] * 9))}" for n in range(12)]
    return "\n".join(["default:", "  a0: &a0 {}", *levels])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# padding\n" * 30_000, "limit of 256 KB"),
        (multiplying("[X]"), "once aliases are expanded"),
        (multiplying("{<<: [X]}"), "once aliases are expanded"),
        ("", "expected an environment id"),
        ("gamma: 0.9", "'gamma' should be an environment id"),
        ("version: 2\ndefault: {}", "upgrade"),
        ("default: {}\nCartPol-v1: {}", "line 2: .*Did you mean 'CartPole-v1'"),
        ("CartPole-v0: {}", "no entry for CartPole-v1"),
        ("# caf\xe9\ndefault: {}".encode("latin-1"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_file_is_refused_by_name(write, content, cause):
    with pytest.raises(UserError, match=rf"own\.yml.*{cause}"):
        preset("dqn", "CartPole-v1", conf=write(content))


@pytest.mark.parametrize("algo", get_algorithm_names())
def test_a_saved_config_gives_the_same_settings_back(algo, tmp_path):
    words = {"word": "no", "number": "1e5", "day": "2027-01-01", "nested": [{"a": None}], "small": 1e-9}
    words |= {"goal": (1, 2), "walls": [(0, (1,)), [()]]}
    config = preset(algo, "CartPole-v1", env_kwargs=words).changed(seed=3, num_threads=2, normalize=True)
    write_config(config, tmp_path / "config.yml")
    assert read_config(tmp_path / "config.yml") == config == preset(conf=tmp_path / "config.yml")
    assert config.env_kwargs == words


@pytest.mark.parametrize(
    "entry",
    [
        "CartPole-v1: {algo: ppo, env_wrapper: own_module.Scaled}",
        "CartPole-v1: {algo: ppo, gym_packages: own_module}",
        "own_module:Own-v0: {algo: ppo}",
    ],
)
def test_a_run_folder_imports_a_module_only_with_trust(write, import_marker, entry):
    with pytest.raises(UserError, match=r"line 1: .*--trust own_module"):
        read_config(write(entry))
    assert not import_marker.exists()
    assert read_config(write(entry), trust=["own_module"]).algo == "ppo"


@pytest.mark.parametrize(
    "setting",
    [
        "policy: own_module.Scaled",
        "callback: [{own_module.Scaled: {factor: 1}}]",
        "policy_kwargs: dict(features_extractor_kwargs=dict(block_class=own_module.Scaled))",
        "rollout_buffer_class: own_module.Scaled",
    ],
)
def test_no_setting_of_a_run_folder_slips_a_class_past_the_trust_rule(write, import_marker, setting):
    with pytest.raises(UserError, match="--trust own_module"):
        read_config(write(f"CartPole-v1:\n  algo: ppo\n  {setting}\n"))
    assert not import_marker.exists()
