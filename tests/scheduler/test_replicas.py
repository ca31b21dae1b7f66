"""Which replica a request goes to, against fake devices."""

from collections import Counter

from tests.support.scheduler_rig import Rig, assert_right, result_of


def replica_of(generation):
    return generation.completions[0].seq.replica


def test_a_request_goes_to_the_replica_that_has_its_prefix():
    rig = Rig(replicas=3)
    first = [rig.add([token] * 9, max_tokens=2) for token in (1, 2, 3)]
    rig.drain()
    second = [rig.add([token] * 12, max_tokens=2) for token in (3, 3, 1)]
    rig.drain()
    assert [*map(replica_of, first)] == [0, 1, 2]
    assert [*map(replica_of, second)] == [2, 2, 0]
    assert all(result_of(each).num_cached_tokens >= 8 for each in second)


def test_unless_that_one_is_much_busier():
    rig = Rig(replicas=2, seqs=16)
    generations = [rig.add([1] * 9, max_tokens=5) for _ in range(12)]
    rig.drain()
    assert Counter(map(replica_of, generations[:4])) == {0: 4}
    assert min(Counter(map(replica_of, generations)).values()) >= 4
    for generation in generations:
        assert_right(generation)


def test_a_replica_that_ends_early_takes_the_requests_that_wait():
    rig = Rig(replicas=2, seqs=1)
    long = rig.add([1], max_tokens=20)
    short = [rig.add([token], max_tokens=2) for token in (2, 3, 4)]
    rig.drain()
    assert [*map(replica_of, [long, *short])] == [0, 1, 1, 1]
