from dataclasses import replace

import pytest

from headrace.engine.rates import Rates
from headrace.engine.share import Capacity, Load, choose_share

LOAD = Load(layers=48, expert_bytes=75 * 10**9, routed=10 / 512, token_flop=4.7e9, wire_bytes=5120)


def card(link_gb_s, cache_gb, noise=1.0):
    rates = Rates(memory_bytes_s=5e11 * noise, matrix_flop_s=7e13 * noise, link_bytes_s=link_gb_s * 1e9 * noise)
    return Capacity(rates, int((cache_gb - 2) * 1e9), int(cache_gb * 1e9))


def test_the_faster_link_and_the_larger_cache_take_more():
    assert choose_share(LOAD, card(25, 8), card(25, 8)) == 0.5
    assert choose_share(LOAD, card(6.7, 8), card(25, 5)) == 0.75
    assert choose_share(LOAD, card(25, 8), card(25, 22)) > 0.5


@pytest.mark.parametrize("noise", [0.85, 0.97, 1.15])
def test_the_noise_of_a_measurement_moves_nothing(noise):
    assert choose_share(LOAD, card(6.7, 8, noise), card(25, 5, 1 / noise)) == 0.75


def test_a_peer_that_would_slow_decode_takes_nothing():
    cpu = Capacity(Rates(5e10, 1e12, None), 0, 0)
    assert choose_share(LOAD, card(25, 20), cpu) == 0
    assert choose_share(replace(LOAD, expert_bytes=5 * 10**9), card(25, 8), card(25, 8)) == 0
