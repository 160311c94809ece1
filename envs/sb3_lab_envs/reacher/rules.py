"""The Reacher task: the circling goal, the reward, the time limit and the 33 observations. y is up."""

import math
from typing import Any

import numpy as np

from sb3_lab_envs.jit import njit
from sb3_lab_envs.reacher import dynamics
from sb3_lab_envs.reacher.dynamics import A_CENTRE, A_DIRECTION, B_CENTRE, B_LENGTH, SHOULDER, Pose, to_world
from sb3_lab_envs.reacher.vectors import Quad, Vector, arithmetic, compose, dot, mix
from sb3_lab_envs.simulator import RUNNING, TRUNCATED
from sb3_lab_envs.streams import random_below, random_unit

STEP_SECONDS, STEPS_PER_DECISION, DECISIONS = 0.02, 4, 1000
FULL_TORQUE, ANGULAR_DRAG, SPIN_CAP = 150.0, 0.05, 7.0
GOAL_ORBIT, GOAL_HEIGHT, GOAL_RADIUS, HAND_RADIUS = 8.0, -1.0, 2.5, 1.0
TOUCH_REWARD = 0.01
HANGING = (1.0, 0.0, 0.0, 0.0)  # A limb's own y points down it: half a turn about x.
HAND_IN_B = (0.0, 1.0, 0.0)

ARM = np.dtype(
    [
        ("angles", np.float64, 4),
        ("rates", np.float64, 4),
        ("goal_degrees", np.float64),
        ("goal_speed", np.float64),  # degrees a physics step
        ("decisions", np.int64),
        ("touches", np.int64),
    ]
)
Arm = Any  # One record of ARM.
Bearing = tuple[float, float]  # An angle's cosine and sine.


@njit()
def start(arms: np.ndarray, env_indices: np.ndarray, streams: np.ndarray, observations: np.ndarray) -> None:
    for env_index in env_indices:
        arm = arms[env_index]
        _store(arm.angles, 0, dynamics.STILL)
        _store(arm.rates, 0, dynamics.STILL)
        arm.goal_degrees, arm.goal_speed = (
            random_below(streams, env_index, 360),
            2 * random_unit(streams, env_index) - 1,
        )
        arm.decisions = arm.touches = 0
        _observe(
            arm, dynamics.compute_pose(dynamics.STILL), _compute_bearing(arm.goal_degrees), observations[env_index]
        )


@njit()
def advance(
    arms: np.ndarray, actions: np.ndarray, endings: np.ndarray, rewards: np.ndarray, observations: np.ndarray
) -> None:
    for env_index in range(len(arms)):
        rewards[env_index] = 0.0
        if endings[env_index] == RUNNING:
            arm = arms[env_index]
            pose, bearing, touches = _play_decision(arm, _compute_torques(_quad(actions[env_index])))
            arm.decisions, arm.touches = arm.decisions + 1, arm.touches + touches
            rewards[env_index] = TOUCH_REWARD * touches
            endings[env_index] = TRUNCATED if arm.decisions >= DECISIONS else RUNNING
            _observe(arm, pose, bearing, observations[env_index])


@arithmetic
def _compute_bearing(degrees: float) -> Bearing:
    return math.cos(math.radians(degrees)), math.sin(math.radians(degrees))


@arithmetic
def _compute_goal(bearing: Bearing) -> Vector:
    return GOAL_ORBIT * bearing[1], GOAL_HEIGHT, GOAL_ORBIT * bearing[0]


@arithmetic
def is_touching(hand: Vector, goal: Vector) -> bool:
    apart = mix(1.0, hand, -1.0, goal)
    return dot(apart, apart) <= (GOAL_RADIUS + HAND_RADIUS) ** 2


@arithmetic
def _play_decision(arm: Arm, torques: Quad) -> tuple[Pose, Bearing, int]:
    angles, rates, touches = _quad(arm.angles), _quad(arm.rates), 0
    pose, bearing = dynamics.compute_pose(angles), _compute_bearing(arm.goal_degrees)
    for _ in range(STEPS_PER_DECISION):
        angles, pose, rates = dynamics.step(angles, pose, rates, torques, STEP_SECONDS, ANGULAR_DRAG, SPIN_CAP)
        bearing = dynamics.turn(*bearing, math.radians(arm.goal_speed))
        touches += is_touching(dynamics.point_on_b(pose, B_LENGTH), _compute_goal(bearing))
    _store(arm.angles, 0, angles)
    _store(arm.rates, 0, rates)
    arm.goal_degrees += STEPS_PER_DECISION * arm.goal_speed
    return pose, bearing, touches


@arithmetic
def _compute_torque(action: float) -> float:
    return FULL_TORQUE * min(max(action, -1.0), 1.0)


@arithmetic
def _compute_torques(action: Quad) -> Quad:
    return (
        _compute_torque(action[0]),
        _compute_torque(action[1]),
        _compute_torque(action[2]),
        _compute_torque(action[3]),
    )


@arithmetic
def _observe(arm: Arm, pose: Pose, bearing: Bearing, out: np.ndarray) -> None:
    spin_a, spin_b = dynamics.compute_spins(pose, _quad(arm.rates))
    velocity_a, velocity_b = dynamics.compute_velocities(pose, _quad(arm.rates))
    turn_a = _joint_turn(pose, 0)
    turn_b = compose(turn_a, _joint_turn(pose, 2))
    centre_a, centre_b = mix(1.0, SHOULDER, A_CENTRE, to_world(pose, A_DIRECTION)), dynamics.point_on_b(pose, B_CENTRE)
    _store(out, 0, (*centre_a, *_compute_rotation(turn_a), *to_world(pose, spin_a), *to_world(pose, velocity_a)))
    _store(out, 13, (*centre_b, *_compute_rotation(turn_b), *to_world(pose, spin_b), *to_world(pose, velocity_b)))
    _store(out, 26, (*_compute_goal(bearing), *HAND_IN_B, arm.goal_speed))


@arithmetic
def _joint_turn(pose: Pose, first_hinge: int) -> Quad:
    cos_x, sin_x = _halved(pose.cos[first_hinge], pose.sin[first_hinge])
    cos_z, sin_z = _halved(pose.cos[first_hinge + 1], pose.sin[first_hinge + 1])
    return compose((sin_x, 0.0, 0.0, cos_x), (0.0, 0.0, sin_z, cos_z))


@arithmetic
def _halved(cos: float, sin: float) -> Bearing:
    """Half of an angle, give or take half a turn, which only changes a quaternion's sign."""
    x, y = (1.0 + cos, sin) if cos >= 0 else (sin, 1.0 - cos)
    shrink = 1.0 / math.sqrt(x * x + y * y)
    return x * shrink, y * shrink


@arithmetic
def _compute_rotation(turn: Quad) -> Quad:
    """Of a rotation's two quaternions, the one with x >= 0, so that equal poses look equal."""
    x, y, z, w = compose(turn, HANGING)
    return (x, y, z, w) if x >= 0 else (-x, -y, -z, -w)


@arithmetic
def _quad(values: np.ndarray) -> Quad:
    return values[0], values[1], values[2], values[3]


@arithmetic
def _store(out: np.ndarray, first: int, values: tuple[float, ...]) -> None:
    for index in range(len(values)):
        out[first + index] = values[index]
