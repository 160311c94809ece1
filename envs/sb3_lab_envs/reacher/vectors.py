"""Vectors and quaternions as plain tuples, which numba keeps in registers."""

from sb3_lab_envs.jit import njit

Vector = tuple[float, float, float]
Quad = tuple[float, float, float, float]

# These flags let the compiler drop products with the many constant zeros. Sums are not reordered.
arithmetic = njit(forceinline=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})


@arithmetic
def add(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@arithmetic
def scale(factor: float, a: Vector) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]


@arithmetic
def mix(p: float, a: Vector, q: float, b: Vector) -> Vector:
    """``p * a + q * b``."""
    return p * a[0] + q * b[0], p * a[1] + q * b[1], p * a[2] + q * b[2]


@arithmetic
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@arithmetic
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@arithmetic
def along(a: Quad, factor: float, b: Quad) -> Quad:
    """``a + factor * b``."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2], a[3] + factor * b[3]


@arithmetic
def inner(a: Quad, b: Quad) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@arithmetic
def compose(a: Quad, b: Quad) -> Quad:
    """The product of two quaternions (x, y, z, w): the turn ``b``, then ``a``."""
    u, v = (a[0], a[1], a[2]), (b[0], b[1], b[2])
    x, y, z = add(mix(a[3], v, b[3], u), cross(u, v))
    return x, y, z, a[3] * b[3] - dot(u, v)
