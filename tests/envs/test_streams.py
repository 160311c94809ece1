import collections

import numpy as np
from scipy.stats import chisquare

from sb3_lab_envs.streams import make_stream, random_bits, shuffle


def test_a_stream_gives_splitmix64s_published_numbers():
    streams = np.array([0, 1234567], np.uint64)
    assert [random_bits(streams, 1) for _ in range(2)] == [6457827717110365317, 3203168211198807973]
    assert streams[0] == 0


def test_every_order_is_equally_likely_across_neighbouring_seeds():
    streams, orders = np.array([make_stream(seed) for seed in range(2400)]), collections.Counter()
    for env_index in range(len(streams)):
        values = np.arange(4)
        shuffle(streams, env_index, values)
        orders[tuple(values)] += 1
    assert len(orders) == 24 and chisquare(list(orders.values())).pvalue > 0.001
