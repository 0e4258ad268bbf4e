import torch
from hypothesis import given
from hypothesis import strategies as st

from robust.noise import Noise

seeds = st.integers(-(2**70), 2**70)


def drawn(noise, slot="slot"):
    return noise.like(torch.empty(len(noise.seeds), 37), slot)


@given(seeds, st.lists(st.integers(0, 200), min_size=1, max_size=6, unique=True))
def test_a_draw_does_not_depend_on_its_batch(seed, draws):
    together = drawn(Noise.for_optimising(seed, "clip", 3, draws))
    alone = torch.cat([drawn(Noise.for_optimising(seed, "clip", 3, [draw])) for draw in draws])
    assert torch.equal(together, alone)


@given(seeds)
def test_every_part_of_the_address_changes_the_noise(seed):
    addresses = [
        (seed, "a", 0, [0]),
        (seed + 1, "a", 0, [0]),
        (seed, "b", 0, [0]),
        (seed, "a", 1, [0]),
        (seed, "a", 0, [1]),
    ]
    rows = [drawn(Noise.for_optimising(*address)) for address in addresses]
    rows += [drawn(Noise.for_scoring(seed, "a", [0])), drawn(Noise.for_optimising(*addresses[0]), "other")]
    assert len(torch.cat(rows).unique(dim=0)) == len(rows)
