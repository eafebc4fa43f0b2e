"""One thread at a time has the device, and slots admit workers by priority and by memory."""

import functools
import signal
import threading
import time
from contextlib import suppress

import pytest

from autokernel_ci.sandbox.device_queue import LATER, URGENT, DeviceQueue
from autokernel_ci.sandbox.gathering import Gathering
from autokernel_ci.sandbox.slots import MOST_USES, ROOMY, Slots


@pytest.fixture
def queue():
    return DeviceQueue()


def compile_for_a_moment(queue):
    with queue.released():
        time.sleep(0.002)


def test_one_thread_at_a_time_has_the_device(queue):
    holders, seen = set(), []

    def task(name):
        for _ in range(5):
            holders.add(name)
            time.sleep(0.001)
            seen.append(set(holders))
            holders.remove(name)
            compile_for_a_moment(queue)
        return name

    tasks = [queue.start(functools.partial(task, name)) for name in range(6)]
    task("the maker")
    assert queue.results(tasks) == list(range(6))
    assert len(seen) == 35 and all(len(names) == 1 for names in seen)


def test_threads_that_have_released_the_device_run_side_by_side(queue):
    everyone = threading.Barrier(3, timeout=30)

    def task():
        with queue.released():
            return everyone.wait()

    assert sorted(queue.results([queue.start(task) for _ in range(3)])) == [0, 1, 2]


def test_urgent_threads_go_first_and_equals_in_the_order_that_they_came(queue):
    order, priorities = [], {"a": LATER, "b": URGENT, "c": LATER, "d": URGENT}
    queue.results([queue.start(functools.partial(order.append, name), at) for name, at in priorities.items()])
    assert order == ["b", "d", "a", "c"]


def test_a_task_s_error_is_raised_once_the_others_have_ended(queue):
    tasks = [queue.start(lambda: 1 / 0), queue.start(functools.partial(compile_for_a_moment, queue))]
    with pytest.raises(ZeroDivisionError):
        queue.results(tasks)
    assert tasks[1].done()


def test_after_a_signal_the_maker_can_still_wait_for_its_tasks(queue):
    maker, has_unwound, events = threading.get_ident(), threading.Event(), []

    def holds_the_device():
        time.sleep(0.2)
        signal.pthread_kill(maker, signal.SIGINT)
        has_unwound.wait(30)
        time.sleep(0.05)
        events.append("first")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            queue.results([queue.start(holds_the_device), queue.start(lambda: events.append("second"))])
    finally:
        signal.signal(signal.SIGINT, before)
    has_unwound.set()
    queue.wait_for_tasks()
    assert events == ["first", "second"] and queue.results([queue.start(lambda: 3)]) == [3]


def admissions(slots, requests):
    """Each request is a name with its bytes and priority. Returns who was inside as each was let in."""
    inside, seen = [], []

    def work(name, nbytes, priority):
        with slots.take(nbytes, priority):
            inside.append(name)
            seen.append("".join(inside))
            slots.queue.wait_until(lambda: name == inside[0] and len(asked) == len(requests))
            inside.remove(name)

    def ask(name):
        asked.append(name)
        work(name, *requests[name])

    asked = []
    slots.queue.results([slots.queue.start(functools.partial(ask, name)) for name in requests])
    return seen


def test_a_free_slot_goes_to_the_lowest_priority(queue):
    requests = {"a": (0, 9), "b": (0, 5), "c": (0, -1), "d": (0, 5), "e": (0, 0)}
    assert admissions(Slots(queue, 1), requests) == ["a", "c", "e", "b", "d"]


def test_no_more_work_at_once_than_there_are_slots(queue):
    assert max(map(len, admissions(Slots(queue, 3), dict.fromkeys("abcdefg", (0, 0))))) == 3


def test_workers_keep_to_the_memory_and_a_small_one_does_not_pass_a_large_one(queue):
    seen = admissions(Slots(queue, 8, 10), {"a": (4, 0), "b": (4, 0), "c": (10, 0), "d": (1, 0)})
    assert seen == ["a", "ab", "c", "d"]


def test_a_worker_larger_than_the_limit_runs_by_itself(queue):
    assert admissions(Slots(queue, 8, 10), {"a": (1, 0), "b": (99, 0), "c": (1, 0)}) == ["a", "b", "c"]


def test_an_error_frees_its_slot(queue):
    slots = Slots(queue, 2, 10)
    with suppress(ZeroDivisionError), slots.take(10, 0):
        raise ZeroDivisionError
    assert admissions(slots, {"a": (5, 0), "b": (5, 0)}) == ["a", "ab"]


def test_only_a_roomy_pool_sets_a_slot_and_its_memory_aside(queue):
    slots = Slots(queue, ROOMY, 10)
    assert [slots.set_aside(8), slots.set_aside(4), slots.set_aside(0)] == [False, True, False]
    assert max(map(len, admissions(slots, dict.fromkeys("abcdefg", (0, 0))))) == ROOMY - 1
    assert max(map(len, admissions(slots, dict.fromkeys("abcdefg", (3, 0))))) == 2


class StandInWorker:
    is_waiting = True

    def end(self):
        self.is_waiting = False


def use(slots, key, nbytes=0):
    with slots.take(nbytes, 0), slots.reused_worker(key, nbytes, StandInWorker) as worker:
        return worker


def test_a_worker_is_reused_for_its_own_key_until_it_is_worn_out(queue):
    slots = Slots(queue)
    first, other = use(slots, "a"), use(slots, "b")
    assert {use(slots, "a") for _ in range(MOST_USES - 1)} == {first} != {other}
    assert not first.is_waiting and use(slots, "a") is not first
    slots.end_idle("b")
    assert not other.is_waiting and use(slots, "a").is_waiting


def test_a_worker_that_failed_or_died_is_not_reused(queue):
    slots = Slots(queue)
    with suppress(ZeroDivisionError), slots.reused_worker("a", 0, StandInWorker) as failed:
        raise ZeroDivisionError
    assert not failed.is_waiting
    use(slots, "a").end()
    assert use(slots, "a").is_waiting


def test_idle_workers_give_way_to_a_new_one_that_needs_their_memory(queue):
    slots = Slots(queue, 8, 10)
    workers = [use(slots, key, 4) for key in "abc"]
    assert [worker.is_waiting for worker in workers] == [False, True, True]


def test_unpausable_work_runs_side_by_side_and_beside_nothing_else(queue):
    gathering, meeting, ticks = Gathering(queue), threading.Barrier(3, timeout=10), []

    def work(number):
        meeting.wait()
        before = len(ticks)
        time.sleep(0.02)
        return len(ticks) - before, 1 / number

    def verdict(number):
        with gathering.expected():
            for _ in range(1 + 5 * number):
                compile_for_a_moment(queue)
            return gathering.run(lambda: work(number), time.monotonic() + 60)

    def other():
        while not all(task.done() for task in tasks):
            ticks.append(compile_for_a_moment(queue))

    tasks = [queue.start(functools.partial(verdict, number)) for number in range(3)]
    queue.results([queue.start(other)])
    assert ticks and [task.result() for task in tasks[1:]] == [(0, 1), (0, 0.5)]
    assert isinstance(tasks[0].exception(), ZeroDivisionError)


def test_unpausable_work_does_not_wait_for_ever_for_one_that_never_comes(queue):
    gathering = Gathering(queue)
    with gathering.expected(), gathering.expected():
        assert gathering.run(lambda: "ran", time.monotonic() + 0.2) == "ran"
