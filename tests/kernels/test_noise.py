"""The noise itself, as each kernel makes it."""

import math

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from support import assert_same_bits, assert_within_error
from torch_bayes.kernels import Rule, Update, cpu, cpu_noise, keyed_normals, reference, stream_key
from torch_bayes.kernels.noise import _box_muller, keyed_normal, philox

COUNT = 1 << 20


def noise(kernel=cpu, seed=1, chain=0, parameter=0, step=1, count=COUNT):
    position, key = torch.zeros(count), stream_key(seed, chain, parameter)
    kernel.apply([Update(position, torch.zeros(count), None, 0.0, Rule(0.0, 1.0), key)], step)
    return position.double()


def assert_independent(a, b):
    assert_within_error(a * b, 0, resolves=0.02)
    assert_within_error((a**2 - 1) * (b**2 - 1), 0, resolves=0.04)


# The known answers that Philox's authors publish with Random123.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), 0, (0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)),
        ((2**32 - 1,) * 4, 2**64 - 1, (0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            0x299F31D0_A4093822,
            (0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A),
        ),
    ],
)
def test_philox_gives_the_published_words(counter, key, expected):
    assert philox(counter, key) == expected
    assert tuple(map(int, philox(tuple(map(torch.tensor, counter)), key))) == expected


@pytest.mark.parametrize("kernel", [cpu, reference])
def test_moments_and_distribution(kernel):
    z = noise(kernel, count=4 * COUNT)
    for power, expected in enumerate([0, 1, 0, 3, 0, 15], 1):
        assert_within_error(z**power, expected)
    assert stats.kstest(z.numpy(), "norm").pvalue > 1e-4


def test_tails():
    edges, steps = torch.tensor([3.0, 4.0, 4.5, 5.0]), 100
    counts = torch.zeros(2, len(edges))
    for step in range(steps):
        z = noise(step=step)
        far = z[z.abs() > 3].unsqueeze(1)
        counts += torch.stack([(far > edges).sum(0), (far < -edges).sum(0)])
    expected = torch.tensor(stats.norm.sf(edges.numpy())) * steps * COUNT
    assert ((counts - expected).abs() < 4.5 * expected.sqrt()).all()


def test_extreme_words_give_finite_normals():
    words = torch.tensor([0, 1, 2**31 - 1, 2**31, 2**32 - 1])
    cosines, sines = _box_muller(*torch.cartesian_prod(words, words).T)
    assert cosines.hypot(sines).max().item() == pytest.approx(math.sqrt(64 * math.log(2)))
    minus_two_log = numba.njit(lambda u: cpu_noise._minus_two_log(numba.float32(u)))
    assert minus_two_log(2.0**-32) == pytest.approx(64 * math.log(2))
    assert minus_two_log(1.0) == 0


@pytest.mark.parametrize("lag", [1, 2, 3, 4, 8, 128, 256, 16_384])
def test_elements_are_independent(lag):
    pairs = noise(count=2 * lag * (COUNT // lag)).view(-1, 2, lag)
    assert_independent(pairs[:, 0].flatten(), pairs[:, 1].flatten())


@pytest.mark.parametrize("name", ["seed", "chain", "parameter", "step"])
@pytest.mark.parametrize("difference", [1, 2**32])
def test_streams_are_independent(name, difference):
    assert_independent(noise(**{name: 1}), noise(**{name: 1 + difference}))


def test_no_stream_is_another_with_its_indices_swapped_or_shifted():
    grid = torch.cartesian_prod(*[torch.arange(4)] * 4).tolist()
    streams = torch.stack([noise(cpu, *indices, count=16) for indices in grid])
    assert len(streams.view(-1, 2).unique(dim=0)) == streams.numel() // 2


def test_one_element_over_time_is_white_noise():
    z = torch.cat([noise(step=step, count=1) for step in range(20_000)])
    assert stats.kstest(z.numpy(), "norm").pvalue > 1e-4
    assert_within_error(z[1:] * z[:-1], 0)


def test_kernels_draw_the_same_noise_to_rounding():
    torch.testing.assert_close(noise(cpu), noise(reference), rtol=0, atol=3e-6)


def test_noise_by_itself_has_the_bits_of_an_updates():
    parts = keyed_normals([stream_key(1, 0, 0), 2**64 - 1], [700, 3], 5, torch.ones(1), 1.0)
    assert_same_bits(parts[:700].double(), noise(cpu, step=5, count=700))
    torch.testing.assert_close(parts[700:], keyed_normal(2**64 - 1, 5, 3))


@given(start=st.integers(0, 50), count=st.integers(0, 50), key=st.integers(0, 2**64 - 1))
def test_a_slice_has_the_noise_of_the_whole(start, count, key):
    whole = keyed_normal(key, 3, 100)
    assert_same_bits(keyed_normal(key, 3, count, start=start), whole[start : start + count])
