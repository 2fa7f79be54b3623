"""Work that crashes or never ends costs only its own process."""

import os
import time
from functools import partial

import psutil
import pytest

from tasuki.cells.nursery import Allowance, CellDied, Nursery
from tests.support.server import all_gone, wait_for

AMPLE = Allowance(most_s=60, prompt_s=60, nicest=0)


def evaluate(cell, expression, allowance=AMPLE):
    """In a cell whose state is a dict, since a cell cannot import this file."""
    return cell.run(partial(eval, expression), allowance)


def process_of(cell):
    return psutil.Process(evaluate(cell, "__import__('os').getpid()"))


@pytest.fixture
def nursery():
    return Nursery(partial(dict, kept=[1]))


def test_each_cell_has_its_own_copy_of_the_state(nursery):
    one, other = nursery.cell(), nursery.cell()
    evaluate(one, "kept.append(2)")
    assert [evaluate(each, "kept") for each in (one, other, nursery.cell())] == [[1, 2], [1], [1]]


@pytest.mark.parametrize(
    "work", ["sum(range(10**15))", "__import__('os').abort()", "1 / 0", "len(b'x' * (3 << 30))"]
)
def test_a_cell_dies_alone(nursery, work):
    doomed, other = nursery.cell(), nursery.cell()
    with pytest.raises(CellDied):
        evaluate(doomed, work, Allowance(0.1 if "sum" in work else 60, 60, 0))
    assert evaluate(other, "kept") == evaluate(nursery.cell(), "kept") == [1]


def test_only_slow_work_has_a_low_priority(nursery):
    cell, nice, usual = nursery.cell(), "__import__('os').nice(0)", os.nice(0)
    until_lowest = f"next(x for _ in range(10**15) if (x := {nice}) >= 19)"
    for _ in range(2):
        assert evaluate(cell, until_lowest, Allowance(60, 0.005, 19)) == 19
        assert evaluate(cell, nice) == usual


def test_what_is_dropped_ends_and_a_lost_nursery_is_replaced():
    nursery = Nursery(dict)
    lost = process_of(nursery.cell()), psutil.Process(nursery._process.pid)
    wait_for(lambda: all_gone(lost[:1]))
    lost[1].kill()
    wait_for(nursery._process.poll)
    parent = process_of(cell := nursery.cell()).parent()
    family = [parent, *parent.children()]
    del cell, nursery
    wait_for(lambda: all_gone(family))


def test_a_nursery_that_cannot_start_is_no_fault_of_the_work():
    with pytest.raises(OSError, match=r"did not start|Broken pipe"):
        Nursery(partial(time.sleep, "a while")).cell()
