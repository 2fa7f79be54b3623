from tests.cluster.soak import soak


def test_no_request_is_lost_while_everything_fails_in_turn():
    soak(requests=200, rounds=1, cases=40, seed=0)
