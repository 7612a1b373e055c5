import itertools
import random

import networkx as nx
import pytest

from onnxifi_py.regions.bisection import culprits
from onnxifi_py.regions.cut import cut


def is_acyclic(dag, region_of):
    merged = {(region_of.get(a, a), region_of.get(b, b)) for a, b in dag.edges}
    return nx.is_directed_acyclic_graph(nx.DiGraph((a, b) for a, b in merged if a != b))


def fewest_by_brute_force(dag, supported):
    for count in itertools.count():
        for labels in itertools.product("abcdefgh"[:count], repeat=len(supported)):
            if is_acyclic(dag, dict(zip(supported, labels, strict=True))):
                return count
    raise AssertionError


@pytest.mark.parametrize("seed", range(10))
def test_the_cut_is_acyclic_and_no_other_has_fewer_regions(seed):
    rng = random.Random(seed)
    for _ in range(30):
        size = rng.randint(1, 9)
        dag = nx.DiGraph(e for e in itertools.combinations(range(size), 2) if rng.random() < 0.4)
        dag.add_nodes_from(range(size))
        supported = [node for node in dag if rng.random() < 0.6]
        regions = cut(dag, set(supported), lambda _: rng.random() < 0.5)
        assert sorted(itertools.chain(*regions)) == sorted(supported)
        assert is_acyclic(dag, {n: f"r{i}" for i, region in enumerate(regions) for n in region})
        assert len(regions) == fewest_by_brute_force(dag, supported)


def test_a_node_that_prefers_it_joins_the_region_of_its_reader():
    dag = nx.DiGraph([("a", "U"), ("U", "b"), ("grows", "b")])
    regions = cut(dag, {"a", "b", "grows"}, lambda node: node == "grows")
    assert [sorted(region) for region in regions] == [["a"], ["b", "grows"]]


@pytest.mark.parametrize("seed", range(20))
def test_bisection_finds_exactly_the_faulty_items(seed):
    rng = random.Random(seed)
    faulty = set(rng.sample(range(200), rng.randint(1, 8)))
    found = culprits(range(200), lambda some: "bad" if faulty & set(some) else None)
    assert set(found) == faulty


def test_bisection_breaks_up_a_pair_that_fails_only_together():
    assert list(culprits(range(50), lambda some: "bad" if {20, 30} <= set(some) else None)) == [30]
