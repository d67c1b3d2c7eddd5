"""The likelihoods' terms, without their constants.

``values`` holds blocks of D lines: the outputs, and then the log square of each of the
likelihood's parameters. ``known`` holds such blocks too: a weight for each target, which is 0 if
it is missing, and then whatever ``Likelihood.row_terms`` gave.
"""

import functools
import math

from .. import jit
from . import stages
from .activations import softplus
from .lanes import LANES, Floats, Register, Total, Whole

_LEAST_LOG_DISPERSION = -20.0  # As in tb.NegativeBinomial.


def _gaussian(values: Floats, slopes: Floats, known: Floats, lines: Whole, width: Whole) -> Total:
    """Means and log variances, against targets and their own variances."""
    total, block = Total(width), lines * width
    with block.loop(LANES) as at:
        half, miss = 0.5 * known[at], values[at] - known[block + at]
        variance = (own := values[block + at].exp()) + known[2 * block + at]
        pull = miss * (precision := 1 / variance)
        total.add(half * (miss * pull + variance.log()))
        slopes[at], slopes[block + at] = 2 * half * pull, half * (1 - miss * pull) * own * precision
    return total


def _bernoulli(values: Floats, slopes: Floats, known: Floats, lines: Whole, width: Whole) -> Total:
    total, block = Total(width), lines * width
    with block.loop(LANES) as at:
        weight, target, logit = known[at], known[block + at], values[at]
        log_sum, chance = softplus(logit)
        total.add(weight * (log_sum - target * logit))
        slopes[at] = weight * (chance - target)
    return total


def _categorical(
    values: Floats, slopes: Floats, known: Floats, lines: Whole, width: Whole
) -> Total:
    """Each class's weight says how far it is the target."""
    total = Total(width)
    with width.loop(LANES) as row:
        largest, odds, weight = Register(width, -math.inf), Register(width), Register(width)
        with lines.loop() as line:
            largest.set(values[line * width + row].at_least(largest.get()))
        with lines.loop() as line:
            at = line * width + row
            slopes[at] = (values[at] - largest.get()).exp()
            odds.add(slopes[at])
            weight.add(known[at])
        log_odds, scale = odds.get().log(), weight.get() / odds.get()
        with lines.loop() as line:
            at = line * width + row
            total.add(known[at] * (largest.get() - values[at] + log_odds))
            slopes[at] = scale * slopes[at] - known[at]
    return total


# The rest go row by row in float64, where their large terms cancel safely.


@jit.inner
def _digamma(x: float) -> float:
    total = 0.0
    while x < 10:
        total, x = total - 1 / x, x + 1
    inverse = 1 / (x * x)
    return total + math.log(x) - 0.5 / x - inverse * (1 / 12 - inverse * (1 / 120 - inverse / 252))


def _student(values_at: int, slopes_at: int, known_at: int, lines: int, width: int) -> float:
    """Centres, log squared scales, and log squared degrees of freedom."""
    values, slopes, known = jit.floats(values_at), jit.floats(slopes_at), jit.floats(known_at)
    total, block = 0.0, lines * width
    for start in range(0, block, width):
        df = math.exp(values[2 * block + start] / 2)
        power = (df + 1) / 2
        constant = math.lgamma(df / 2) - math.lgamma(power) + math.log(df) / 2
        constant_slope = (df * (_digamma(df / 2) - _digamma(power)) + 1) / 2
        for at in range(start, start + width):
            weight, miss, log_square = known[at], values[at] - known[block + at], values[block + at]
            spread = df * math.exp(log_square)
            tail, pull = math.log1p(miss * miss / spread), power * miss / (spread + miss * miss)
            total += weight * (power * tail + log_square / 2 + constant)
            slopes[at], slopes[block + at] = 2 * weight * pull, weight * (0.5 - pull * miss)
            slopes[2 * block + at] = weight * (df * tail / 2 - pull * miss + constant_slope) / 2
    return total


def _poisson(values_at: int, slopes_at: int, known_at: int, lines: int, width: int) -> float:
    values, slopes, known = jit.floats(values_at), jit.floats(slopes_at), jit.floats(known_at)
    total, block = 0.0, lines * width
    for at in range(block):
        log_rate, count = 1.0 * values[at], known[block + at]
        rate = math.exp(log_rate)
        total += known[at] * (rate - count * log_rate)
        slopes[at] = known[at] * (rate - count)
    return total


def _negative_binomial(
    values_at: int, slopes_at: int, known_at: int, lines: int, width: int
) -> float:
    """Log means and log dispersions."""
    values, slopes, known = jit.floats(values_at), jit.floats(slopes_at), jit.floats(known_at)
    total, block = 0.0, lines * width
    for at in range(block):
        is_clamped = values[block + at] < _LEAST_LOG_DISPERSION
        log_dispersion = _LEAST_LOG_DISPERSION if is_clamped else values[block + at]
        size, logit = math.exp(-log_dispersion), values[at] + log_dispersion
        weight, count, odds = known[at], known[block + at], math.exp(logit)
        log_sum, pull = math.log1p(odds), (size + count) * odds / (1 + odds) - count
        gammas = math.lgamma(size) - math.lgamma(size + count)
        total += weight * ((size + count) * log_sum - count * logit + gammas)
        by_size = size * (log_sum + _digamma(size) - _digamma(size + count))
        slopes[at] = weight * pull
        slopes[block + at] = 0.0 if is_clamped else weight * (pull - by_size)
    return total


_IN_LANES = {"gaussian": _gaussian, "bernoulli": _bernoulli, "categorical": _categorical}
_BY_ROW = {"student": _student, "poisson": _poisson, "negative_binomial": _negative_binomial}


@functools.cache
def address_of(family: str) -> int:
    if family in _BY_ROW:
        return jit.address_of(_BY_ROW[family], stages.TERMS)
    return stages.address_of_terms(f"{family}_terms", _IN_LANES[family])
