"""Rigid-body dynamics of the arm, in joint coordinates, so that its joints can never drift apart.

shoulder o   (0, 0.02, 0)     Each joint is a hinge about the parent's x, then one about the limb's own z.
         |                    ``angles`` and ``rates`` list them: shoulder x, shoulder z, elbow x, elbow z.
         A   upper arm
   elbow o   (0, -7, 0)       Vectors are in A's frame, where most of their parts are constants.
         B   forearm          Both masses are 1. Units are metres, seconds and radians.
    hand O   (0, -13, 0)
"""

import math
from typing import NamedTuple

from sb3_lab_envs.reacher.vectors import Quad, Vector, add, along, arithmetic, cross, dot, inner, mix, scale

GRAVITY = 9.81
SHOULDER = (0.0, 0.02, 0.0)
A_CENTRE, A_LENGTH = 4.02, 7.02  # from the shoulder
B_CENTRE, B_MASS_CENTRE, B_LENGTH = 3.0, 4.455, 6.0  # from the elbow
A_INERTIA, B_INERTIA = (2.751, 0.122), (3.859, 0.257)  # across and along the limb

A_DIRECTION, SHOULDER_Z, ELBOW_X = (0.0, -1.0, 0.0), (0.0, 0.0, 1.0), (1.0, 0.0, 0.0)
ZERO = (0.0, 0.0, 0.0)
STILL = (0.0, 0.0, 0.0, 0.0)


class Pose(NamedTuple):
    """The cosines and sines of the four joint angles."""

    cos: Quad
    sin: Quad


@arithmetic
def compute_pose(angles: Quad) -> Pose:
    a, b, c, d = angles
    return Pose(
        (math.cos(a), math.cos(b), math.cos(c), math.cos(d)), (math.sin(a), math.sin(b), math.sin(c), math.sin(d))
    )


@arithmetic
def compute_world_axes(pose: Pose) -> tuple[Vector, Vector, Vector]:
    """The world's x, y and z. The first is also the shoulder's x hinge."""
    cos, sin = pose
    x = cos[1], -sin[1], 0.0
    return x, (cos[0] * sin[1], cos[0] * cos[1], -sin[0]), (sin[0] * sin[1], sin[0] * cos[1], cos[0])


@arithmetic
def to_world(pose: Pose, vector: Vector) -> Vector:
    x, y, z = compute_world_axes(pose)
    return dot(x, vector), dot(y, vector), dot(z, vector)


@arithmetic
def b_direction(pose: Pose) -> Vector:
    return pose.sin[3], -pose.cos[3] * pose.cos[2], -pose.cos[3] * pose.sin[2]


@arithmetic
def point_on_b(pose: Pose, from_elbow: float) -> Vector:
    """In world coordinates."""
    return add(SHOULDER, to_world(pose, mix(A_LENGTH, A_DIRECTION, from_elbow, b_direction(pose))))


@arithmetic
def _elbow_z(pose: Pose) -> Vector:
    return 0.0, -pose.sin[2], pose.cos[2]


@arithmetic
def compute_spins(pose: Pose, rates: Quad) -> tuple[Vector, Vector]:
    """The angular velocities of A and B."""
    spin_a = mix(rates[0], compute_world_axes(pose)[0], rates[1], SHOULDER_Z)
    return spin_a, add(spin_a, mix(rates[2], ELBOW_X, rates[3], _elbow_z(pose)))


@arithmetic
def compute_velocities(pose: Pose, rates: Quad) -> tuple[Vector, Vector]:
    """The velocities of A's and B's centres of mass."""
    spin_a, spin_b = compute_spins(pose, rates)
    swing_a = cross(spin_a, A_DIRECTION)
    return scale(A_CENTRE, swing_a), mix(A_LENGTH, swing_a, B_MASS_CENTRE, cross(spin_b, b_direction(pose)))


@arithmetic
def _compute_momenta(pose: Pose, spin_a: Vector, spin_b: Vector) -> tuple[Vector, Vector]:
    """Each limb's inertia tensor times a vector."""
    limb_b = b_direction(pose)
    about_a = mix(A_INERTIA[0], spin_a, (A_INERTIA[1] - A_INERTIA[0]) * dot(spin_a, A_DIRECTION), A_DIRECTION)
    return about_a, mix(B_INERTIA[0], spin_b, (B_INERTIA[1] - B_INERTIA[0]) * dot(spin_b, limb_b), limb_b)


@arithmetic
def _compute_joint_loads(pose: Pose, torque_a: Vector, torque_b: Vector, force_a: Vector, force_b: Vector) -> Quad:
    """The torque about each hinge of loads on the two centres of mass."""
    at_elbow = mix(1.0, torque_b, B_MASS_CENTRE, cross(b_direction(pose), force_b))
    at_shoulder = add(add(torque_a, at_elbow), cross(A_DIRECTION, mix(A_CENTRE, force_a, A_LENGTH, force_b)))
    return dot(compute_world_axes(pose)[0], at_shoulder), at_shoulder[2], at_elbow[0], dot(_elbow_z(pose), at_elbow)


@arithmetic
def _mass_times(pose: Pose, rates: Quad) -> Quad:
    spin_a, spin_b = compute_spins(pose, rates)
    about_a, about_b = _compute_momenta(pose, spin_a, spin_b)
    velocity_a, velocity_b = compute_velocities(pose, rates)
    return _compute_joint_loads(pose, about_a, about_b, velocity_a, velocity_b)


@arithmetic
def _compute_response(pose: Pose, loads: Quad) -> Quad:
    """Solve ``mass matrix @ x = loads``. The elbow's 2x2 block is diagonal, so it is eliminated first."""
    row0, row1 = _mass_times(pose, (1.0, 0.0, 0.0, 0.0)), _mass_times(pose, (0.0, 1.0, 0.0, 0.0))
    ease2 = 1.0 / _mass_times(pose, (0.0, 0.0, 1.0, 0.0))[2]
    ease3 = 1.0 / (B_INERTIA[0] + B_MASS_CENTRE**2)
    free0, free1 = (0.0, 0.0, row0[2] * ease2, row0[3] * ease3), (0.0, 0.0, row1[2] * ease2, row1[3] * ease3)
    m00, m01, m11 = row0[0] - inner(free0, row0), row0[1] - inner(free0, row1), row1[1] - inner(free1, row1)
    load0, load1 = loads[0] - inner(free0, loads), loads[1] - inner(free1, loads)
    reciprocal = 1.0 / (m00 * m11 - m01 * m01)
    x0, x1 = (m11 * load0 - m01 * load1) * reciprocal, (m00 * load1 - m01 * load0) * reciprocal
    return along(along((x0, x1, loads[2] * ease2, loads[3] * ease3), -x0, free0), -x1, free1)


@arithmetic
def _compute_tip_acceleration(direction: Vector, spin: Vector, spin_change: Vector) -> Vector:
    return add(cross(spin_change, direction), cross(spin, cross(spin, direction)))


@arithmetic
def _compute_free_accelerations(pose: Pose, rates: Quad) -> Quad:
    """Under gravity alone, by Newton and Euler: the loads that steady rates would need, reversed."""
    spin_a, spin_b = compute_spins(pose, rates)
    change_a = scale(rates[1], cross(spin_a, SHOULDER_Z))
    change_b = add(change_a, mix(rates[2], cross(spin_a, ELBOW_X), rates[3], cross(spin_b, _elbow_z(pose))))
    tip_a = _compute_tip_acceleration(A_DIRECTION, spin_a, change_a)
    tip_b = _compute_tip_acceleration(b_direction(pose), spin_b, change_b)
    lift = scale(GRAVITY, compute_world_axes(pose)[1])
    force_a, force_b = mix(1.0, lift, A_CENTRE, tip_a), add(lift, mix(A_LENGTH, tip_a, B_MASS_CENTRE, tip_b))
    (about_a, about_b), (gain_a, gain_b) = (
        _compute_momenta(pose, spin_a, spin_b),
        _compute_momenta(pose, change_a, change_b),
    )
    torque_a, torque_b = add(gain_a, cross(spin_a, about_a)), add(gain_b, cross(spin_b, about_b))
    return _compute_response(pose, along(STILL, -1.0, _compute_joint_loads(pose, torque_a, torque_b, force_a, force_b)))


@arithmetic
def turn(cos: float, sin: float, angle: float) -> tuple[float, float]:
    """Add a small angle by Taylor series: much faster than sines, and within 1e-9 up to 0.28, a capped step."""
    square = angle * angle
    by_cos = 1.0 - square * (1 / 2 - square * (1 / 24 - square * (1 / 720)))
    by_sin = angle * (1.0 - square * (1 / 6 - square * (1 / 120 - square * (1 / 5040))))
    return cos * by_cos - sin * by_sin, sin * by_cos + cos * by_sin


@arithmetic
def _turned(pose: Pose, seconds: float, rates: Quad) -> Pose:
    (cos, sin), by = pose, along(STILL, seconds, rates)
    a, b = turn(cos[0], sin[0], by[0]), turn(cos[1], sin[1], by[1])
    c, d = turn(cos[2], sin[2], by[2]), turn(cos[3], sin[3], by[3])
    return Pose((a[0], b[0], c[0], d[0]), (a[1], b[1], c[1], d[1]))


@arithmetic
def _coast(pose: Pose, rates: Quad, seconds: float) -> tuple[Quad, Quad]:
    """One classical Runge-Kutta step under gravity. Returns the mean rates over it, and the rates at its end."""
    mean_rates, end_rates, trial_pose, trial_rates = STILL, rates, pose, rates
    for weight, reach in ((1 / 6, 0.5), (1 / 3, 0.5), (1 / 3, 1.0), (1 / 6, 0.0)):
        accelerations = _compute_free_accelerations(trial_pose, trial_rates)
        mean_rates, end_rates = (
            along(mean_rates, weight, trial_rates),
            along(end_rates, weight * seconds, accelerations),
        )
        trial_pose = _turned(pose, reach * seconds, trial_rates)
        trial_rates = along(rates, reach * seconds, accelerations)
    return mean_rates, end_rates


@arithmetic
def _free_spin(
    spin: Vector, limb: Vector, inertia: tuple[float, float], impulse: Vector, kept: float, cap: float
) -> Vector:
    """The spin that an impulse would leave on a limb with no joints. Drag keeps the share ``kept`` of it."""
    gain = mix(1 / inertia[0], impulse, (1 / inertia[1] - 1 / inertia[0]) * dot(impulse, limb), limb)
    spin = scale(kept, add(spin, gain))
    return spin if dot(spin, spin) <= cap * cap else scale(cap / math.sqrt(dot(spin, spin)), spin)


@arithmetic
def _kick(pose: Pose, rates: Quad, impulses: Quad, kept: float, cap: float) -> Quad:
    """Apply torque, drag and the cap to each limb as if it were free, and only then the joints, as a game engine does.

    The order matters. A free limb twists so easily that torque along it trips the cap, which also brakes its swing.
    """
    x, _, z = compute_world_axes(pose)
    spin_a, spin_b = compute_spins(pose, rates)
    free_a = _free_spin(spin_a, A_DIRECTION, A_INERTIA, mix(impulses[0], x, impulses[1], z), kept, cap)
    free_b = _free_spin(spin_b, b_direction(pose), B_INERTIA, mix(impulses[2], x, impulses[3], z), kept, cap)
    gain_a, gain_b = _compute_momenta(pose, mix(1.0, free_a, -1.0, spin_a), mix(1.0, free_b, -1.0, spin_b))
    return along(rates, 1.0, _compute_response(pose, _compute_joint_loads(pose, gain_a, gain_b, ZERO, ZERO)))


@arithmetic
def _brake(pose: Pose, rates: Quad, spin_a: Vector, spin_b: Vector, cap: float) -> Quad:
    """Slow the one limb whose spin is given to ``cap``, by an impulse on that limb against its spin."""
    speed = math.sqrt(dot(spin_a, spin_a) + dot(spin_b, spin_b))
    loads = _compute_joint_loads(pose, spin_a, spin_b, ZERO, ZERO)
    response = _compute_response(pose, loads)
    return along(rates, speed * (cap - speed) / inner(loads, response), response)


@arithmetic
def _limit_speed(pose: Pose, rates: Quad, cap: float) -> Quad:
    spin_a, spin_b = compute_spins(pose, rates)
    if max(dot(spin_a, spin_a), dot(spin_b, spin_b)) <= cap * cap:
        return rates
    if dot(spin_a, spin_a) > cap * cap:
        rates = _brake(pose, rates, spin_a, ZERO, cap)
        spin_b = compute_spins(pose, rates)[1]
    if dot(spin_b, spin_b) > cap * cap:
        rates = _brake(pose, rates, ZERO, spin_b, cap)
    spin_a, spin_b = compute_spins(pose, rates)  # Braking one limb can speed up the other a little.
    return along(STILL, cap / math.sqrt(max(dot(spin_a, spin_a), dot(spin_b, spin_b), cap * cap)), rates)


@arithmetic
def step(
    angles: Quad, pose: Pose, rates: Quad, torques: Quad, seconds: float, drag: float, cap: float
) -> tuple[Quad, Pose, Quad]:
    """Advance the arm. ``torques`` act about the world's x and z on A, then on B; ``cap`` limits each limb's spin."""
    rates = _kick(pose, rates, along(STILL, seconds, torques), 1.0 - drag * seconds, cap)
    mean_rates, rates = _coast(pose, rates, seconds)
    pose = _turned(pose, seconds, mean_rates)
    return along(angles, seconds, mean_rates), pose, _limit_speed(pose, rates, cap)
