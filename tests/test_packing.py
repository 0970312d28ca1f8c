from itertools import combinations, pairwise

import numpy as np
import pytest

from qlora_kit.packing import Size, build_pack, computed_rows, depth_first, divide, each_alone, padded, split

from tiny import forest


def visible(pack, row):
    return [j for j in range(row + 1) if row < pack.subtree_end[j]]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("share", [True, False])
def test_each_target_sees_exactly_its_own_context(seed, share):
    examples = forest(seed, longest=12)
    pack = build_pack(examples, share)
    pack = padded(pack, len(pack) + seed % 3, len(pack.rows) + seed % 2)
    for example, pairs in zip(examples, pack.per_example(np.arange(len(pack.rows))), strict=True):
        for target, pair in zip(example.targets, pairs, strict=True):
            rows = visible(pack, pack.rows[pair])
            assert pack.tokens[rows].tolist() == example.ids[:target].tolist()
            assert pack.positions[rows].tolist() == list(range(target))
            assert pack.wanted[pair] == example.ids[target]


@pytest.mark.parametrize("seed", range(30))
def test_each_distinct_prefix_is_one_row(seed):
    examples = forest(seed)
    prefixes = {tuple(e.ids[: end + 1]) for e in examples for end in range(e.targets[-1])}
    assert len(build_pack(examples)) == computed_rows(examples) == len(prefixes)


def all_cuts(examples, cuts):
    order = depth_first([example.inputs for example in examples])[0]
    for inner in combinations(range(1, len(order)), cuts):
        yield [order[a:b] for a, b in pairwise([0, *inner, len(order)])]


def sizes(examples, groups):
    return np.array([computed_rows([examples[index] for index in group]) for group in groups if group])


@pytest.mark.parametrize("seed", range(8))
def test_split_is_the_cheapest_that_fits(seed):
    examples = forest(seed, count=5, longest=15)

    def cost(rows):
        return np.where(rows > 45, np.inf, rows + 7.0)

    groups = split(each_alone(examples), lambda size: cost(size.rows))
    assert sorted(index for group in groups for index in group) == list(range(len(examples)))
    best = min(cost(sizes(examples, cut)).sum() for n in range(len(examples)) for cut in all_cuts(examples, n))
    assert cost(sizes(examples, groups)).sum() == best < np.inf


@pytest.mark.parametrize("seed", range(8))
def test_split_prices_each_pack_by_its_own_size(seed):
    examples, priced = forest(seed), []
    split(each_alone(examples), lambda size: priced.append(size) or size.rows * 1.0)
    ordered = [examples[index] for index in depth_first([example.inputs for example in examples])[0]]
    for count, size in enumerate(np.array(priced[-1]).T, 1):
        real = build_pack(ordered[-count:]).size
        assert Size(*size)._replace(scored=real.scored) == real and Size(*size).scored >= real.scored


@pytest.mark.parametrize("seed", range(8))
def test_processes_get_balanced_shares(seed):
    examples = forest(seed)
    shares = divide(each_alone(examples), 3)
    assert sorted(index for share in shares for index in share) == list(range(len(examples)))
    assert sizes(examples, shares).max() == min(sizes(examples, cut).max() for cut in all_cuts(examples, 2))
    assert divide(each_alone(examples[:1]), 3) == [[0], [], []]
