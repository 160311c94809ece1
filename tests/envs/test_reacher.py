import gymnasium as gym
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sb3_lab_envs.reacher import dynamics

REACHER, NO_CAP = "sb3_lab/Reacher-v0", 1e9
ARM = """
<mujoco><option gravity="0 -9.81 0" integrator="RK4" timestep="0.0002"/><worldbody>
  <body name="A" pos="0 -4 0">
    <joint pos="0 4.02 0" axis="1 0 0"/> <joint pos="0 4.02 0" axis="0 0 1"/>
    <inertial pos="0 0 0" mass="1" diaginertia="2.751 0.122 2.751"/>
    <body name="B" pos="0 -6 0">
      <joint pos="0 3 0" axis="1 0 0"/> <joint pos="0 3 0" axis="0 0 1"/>
      <inertial pos="0 -1.455 0" mass="1" diaginertia="3.859 0.257 3.859"/>
      <site name="hand" pos="0 -3 0"/>
    </body>
  </body>
</worldbody></mujoco>"""
MODEL = mujoco.MjModel.from_xml_string(ARM)


def mujoco_arm(angles, rates):
    data = mujoco.MjData(MODEL)
    data.qpos[:], data.qvel[:] = angles, rates
    mujoco.mj_forward(MODEL, data)
    return data


def mujoco_velocity(data, body):
    """Angular, then linear at the centre of mass, in world axes."""
    velocity = np.zeros(6)
    mujoco.mj_objectVelocity(MODEL, data, mujoco.mjtObj.mjOBJ_BODY, body, velocity, 0)
    return velocity


def energy(angles, rates):
    data = mujoco_arm(angles, rates)
    mujoco.mj_energyPos(MODEL, data)
    mujoco.mj_energyVel(MODEL, data)
    return data.energy.sum()


def mujoco_path(torques, drag):
    data = mujoco_arm(0, 0)
    for held in torques.reshape(-1, 2, 2):
        data.xfrc_applied[1:, [3, 5]] = held
        for _ in range(40):  # 0.08 s in all.
            for body in (1, 2) if drag else ():
                axes, (x, z) = data.ximat[body].reshape(3, 3), held[body - 1]
                momentum = axes @ (MODEL.body_inertia[body] * (axes.T @ mujoco_velocity(data, body)[:3]))
                data.xfrc_applied[body, 3:] = np.array([x, 0, z]) - drag * momentum
            mujoco.mj_step(MODEL, data, 10)
        yield data.qpos.copy()


def our_path(torques, steps_each, drag, angles=dynamics.STILL, cap=NO_CAP):
    rates = dynamics.STILL
    for held in torques:
        pose = dynamics.compute_pose(angles)
        for _ in range(steps_each):
            angles, pose, rates = dynamics.step(angles, pose, rates, tuple(held), 0.08 / steps_each, drag, cap)
        yield angles, rates


@pytest.mark.parametrize("drag", [0.0, 0.05])
def test_trajectories_converge_to_mujocos_as_the_step_shrinks(drag):
    torques = 150 * np.random.default_rng(0).normal(size=(20, 4)).clip(-1, 1)
    expected = np.array(list(mujoco_path(torques, drag)))
    errors = [np.abs([a for a, _ in our_path(torques, steps, drag)] - expected).max() for steps in (4, 40, 400)]
    assert np.abs(expected).max() > 1
    assert errors[1] < errors[0] / 7 and errors[2] < errors[1] / 7 and errors[2] < 0.005


def test_without_drag_or_torque_energy_is_kept_for_a_whole_episode():
    start = (1.2, 0.5, -0.7, 0.4)
    energies = np.array([energy(*state) for state in our_path(np.zeros((1000, 4)), 4, 0.0, start)])
    above_rest = energy(start, 0) - energy(0, 0)
    assert np.abs(energies - energy(start, 0)).max() < 0.01 * above_rest


def test_a_fall_from_any_pose_gains_no_energy_under_the_speed_cap():
    for start in np.random.default_rng(0).uniform(-np.pi, np.pi, (8, 4)):
        path = list(our_path(np.zeros((1000, 4)), 4, 0.0, tuple(start), cap=7.0))
        assert max(energy(*state) for state in path[::20]) - energy(start, 0) < 0.001 * (
            energy(start, 0) - energy(0, 0)
        )


def test_observations_describe_the_bodies_as_mujoco_does():
    env, rng = gym.make(REACHER), np.random.default_rng(1)
    env.reset(seed=0)
    for _ in range(150):
        observation, arm = env.step(rng.normal(0.4, 1, 4))[0], env.simulator.arms[0]
        data = mujoco_arm(arm["angles"], arm["rates"])
        for body, part in ((1, observation[:13]), (2, observation[13:26])):
            np.testing.assert_allclose(part[:3], data.xpos[body], atol=1e-4)
            upside_down = data.xmat[body].reshape(3, 3) * [1, -1, -1]
            np.testing.assert_allclose(Rotation.from_quat(part[3:7]).as_matrix(), upside_down, atol=1e-4)
            np.testing.assert_allclose(part[7:], mujoco_velocity(data, body), atol=1e-4)


def test_the_arm_starts_hanging_and_stays_so_while_the_goal_circles():
    envs = gym.make_vec(REACHER, 200)
    first, _ = envs.reset(seed=0)
    hanging = [0, -4, 0, 1, *[0] * 9, 0, -10, 0, 1, *[0] * 9]
    later = envs.step(np.zeros((200, 4)))[0]
    for batch in (first, later):
        np.testing.assert_allclose(batch[:, :26] - hanging, 0, atol=1e-6)
        np.testing.assert_allclose(np.hypot(batch[:, 26], batch[:, 28]), 8, atol=1e-5)
        assert (batch[:, [27, 29, 30, 31]] == [-1, 0, 1, 0]).all()
    before, after = (np.degrees(np.arctan2(batch[:, 26], batch[:, 28])) for batch in (first, later))
    np.testing.assert_allclose(before, before.round(), atol=1e-3)
    np.testing.assert_allclose((after - before + 180) % 360 - 180, 4 * first[:, 32], atol=1e-3)
    assert -1 <= first[:, 32].min() < -0.9 and 0.9 < first[:, 32].max() <= 1


@pytest.mark.parametrize(("distance", "reward"), [(3.3, 0.04), (3.7, 0.0)])
def test_each_physics_step_within_3_5_pays(distance, reward):
    env, angles = gym.make(REACHER), (-0.7, 0.0, -1.9, 0.0)
    env.reset(seed=0)
    hand, degrees = mujoco_arm(angles, 0).site("hand").xpos, np.linspace(0, 90, 900)
    goals = np.column_stack([8 * np.sin(np.radians(degrees)), np.full(900, -1), 8 * np.cos(np.radians(degrees))])
    arm, nearest = env.simulator.arms[0], np.abs(np.linalg.norm(goals - hand, axis=1) - distance).argmin()
    arm["angles"], arm["goal_degrees"], arm["goal_speed"] = angles, degrees[nearest], 0
    assert env.step(np.zeros(4))[1] == reward


def test_clipped_normal_actions_score_as_in_the_original_over_1000_decisions():
    envs, rng = gym.make_vec(REACHER, 100), np.random.default_rng(0)
    envs.reset(seed=0)
    steps = [envs.step(rng.normal(size=(100, 4)).clip(-1, 1))[1:4] for _ in range(1000)]
    rewards, terminated, truncated = np.array(steps).transpose(1, 0, 2)
    assert 0.03 < rewards.sum(axis=0).mean() < 0.3
    assert not terminated.any() and not truncated[:-1].any() and truncated[-1].all()


def test_no_actions_in_range_break_the_arm_or_its_speed_cap():
    envs, rng = gym.make_vec(REACHER, 60), np.random.default_rng(0)
    batch, _ = envs.reset(seed=0)
    steady = rng.choice([-1.0, 0.0, 1.0], (20, 4))
    for _ in range(1000):
        pumping = np.sign(batch[:20, [7, 9, 20, 22]] + 1e-9)
        batch = envs.step(np.vstack([pumping, steady, rng.choice([-1.0, 1.0], (20, 4))]))[0]
        assert batch in envs.observation_space
        assert np.linalg.norm(batch[:, [[7, 8, 9], [20, 21, 22]]], axis=2).max() < 7.0001


def test_actions_beyond_the_range_are_clipped():
    envs = gym.make_vec(REACHER, 2)
    envs.reset(seed=[0, 0])
    batch = envs.step([[1, -1, 0.5, 1], [1e300, -3, 0.5, 2]])[0]
    assert (batch[0] == batch[1]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_action_is_refused_with_its_lane(value):
    envs = gym.make_vec(REACHER, 2)
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=rf"action \[0.0, {value}, 0.0, 0.0\] in environment 1 is not finite"):
        envs.step([[0, 0, 0, 0], [0, value, 0, 0]])
    assert np.isfinite(envs.step(np.zeros((2, 4)))[0]).all()
