"""The gateway's decisions: where a request goes, and whether it is let in."""

from collections import Counter

import pytest

from tasuki.scheduling.pace import Pace
from tasuki.scheduling.sources import Prefix
from tasuki.settings import GatewayOptions
from tasuki_gateway.admission import Admission, Ticket
from tasuki_gateway.errors import Overloaded
from tasuki_gateway.routing import Speeds, Standing, Wanted, promise, route

SPEEDS = Speeds(Pace(step_s=0.01, token_s=0.001, doubling_position=1e9), 0.002, token_copy_s=1e-4)


def workers(*names):
    return [Standing(name, capacity=100_000) for name in names]


def send(decoders, prefills=(), length=1010, batch=False, **cached):
    wanted = Wanted(length, 16, batch, cached, now=0)
    chosen = route(wanted, decoders, prefills, SPEEDS)
    promise(chosen, wanted)
    return chosen


def test_each_role_goes_where_the_prefix_is():
    decoders, prefills = workers("d0", "d1"), workers("p0", "p1")
    chosen = send(decoders, prefills, d1=1008, p0=16)
    assert (chosen.decode.id, chosen.computer.id, chosen.prefix) == ("d1", "d1", Prefix("d1", 1008))
    chosen = send(decoders, prefills, length=2000, p1=1008)
    assert (chosen.prefill.id, chosen.computer.id) == ("p1", "p1")


def test_a_hot_prefix_spreads_once_its_owner_is_saturated():
    decoders, placed = workers("owner", "other"), []
    for _ in range(10):
        chosen = send(decoders, owner=1008)
        chosen.decode.streams += 1
        placed.append(chosen.decode.id)
        assert chosen.prefix == Prefix("owner", 1008)
    assert placed[:5] == ["owner"] * 5 and "other" in placed


def test_a_burst_spreads_before_any_worker_has_reported_it():
    decoders, prefills = workers("d0", "d1"), workers("p0", "p1", "p2")
    assert set(Counter(send(decoders, prefills).prefill.id for _ in range(3)).values()) == {1}


def test_idle_workers_fill_their_caches_alike():
    decoders, placed = [Standing("small", 1000), Standing("large", 3000)], Counter()
    for _ in range(40):
        chosen = send(decoders)
        chosen.decode.busy_until = 0
        placed[chosen.decode.id] += 1
    assert abs(placed["small"] - 10) <= 1


def test_only_batch_work_waits_behind_batch_work():
    decoders = [Standing("batchy", 1, batch_until=100), Standing("busy", 1, 1, 1)]
    assert [send(decoders, batch=x).decode.id for x in (False, True)] == ["batchy", "busy"]


def admitted(admission, tenant, batch=False, elsewhere=0):
    """How many more it is let in. The nameless tenant has `elsewhere` at other gateways."""
    elsewhere = Counter({Ticket("", False): elsewhere})
    for count in range(100):
        try:
            admission.enter(Ticket(tenant, batch), places=4, elsewhere=elsewhere)
        except Overloaded:
            return count
    raise AssertionError("the queue has no bound")


def test_the_queue_is_bounded_across_gateways_and_frees_up():
    admission = Admission(GatewayOptions())
    assert admitted(admission, "", elsewhere=6) == 10
    admission.leave(Ticket("", False))
    assert admitted(admission, "", elsewhere=6) == 1
    with pytest.raises(Overloaded, match="61 s"):
        admission.check_wait(61)


@pytest.mark.parametrize("flood_is_elsewhere", [False, True])
def test_a_flood_cannot_take_another_keys_share(flood_is_elsewhere):
    admission = Admission(GatewayOptions(api_keys=("a", "b", "c")))
    elsewhere = 16 * flood_is_elsewhere
    assert flood_is_elsewhere or admitted(admission, "flood") == 16
    assert admitted(admission, "quiet", elsewhere=elsewhere) == 8
    assert admitted(admission, "" if flood_is_elsewhere else "flood", elsewhere=elsewhere) == 0


def test_batch_work_never_keeps_interactive_work_out():
    admission = Admission(GatewayOptions(max_queued=1))
    assert [admitted(admission, "", batch) for batch in (True, False, True)] == [5, 5, 0]
