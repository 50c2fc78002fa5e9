"""Exact integer arithmetic for kernels. Nothing here overflows on int64 arguments."""

from haversack_solver.jit import helper, product_less


@helper
def gcd(a: int, b: int) -> int:
    """The greatest common divisor of two non-negative numbers. Immediate when `a` is 1."""
    while a > 1:
        a, b = b % a, a
    return b if a == 0 else a


@helper
def gains(needed: int, slack: int, weight: int, value: int) -> bool:
    """Whether `slack`, at a price of `value` per `weight`, is worth at least `needed`.

    Negative slack is weight that has to be given up, and costs the same price.
    """
    return not product_less(slack, value, needed, weight)


@helper
def worth(slack: int, weight: int, value: int) -> int:
    """floor(slack * value / weight), clamped to [-2**62, 2**62).

    A wide product is divided bit by bit: that division needs a library that Numba does not link.
    """
    if product_less(slack, value, 1 << 62, 1) and product_less(-1, 1 << 62, slack, value):
        return slack * value // weight
    result = 0 if slack >= 0 else -(1 << 62)
    for bit in range(61, -1, -1):
        if gains(result + (1 << bit), slack, weight, value):
            result += 1 << bit
    return result
