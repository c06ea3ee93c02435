import threading
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor

import cloudpickle
import pytest

from dspy_hbbops import InputError, ServiceError, select_prompt

pytestmark = pytest.mark.usefixtures("remove_retry_delays")


class FaultyExecutor(Executor):
    """Pickles each call and runs it at once, unless `get_error(call_index)` returns an error for its future."""

    def __init__(self, get_error):
        self._get_error = get_error
        self._call_count = 0

    def submit(self, call):
        future = Future()
        error = self._get_error(self._call_count)
        self._call_count += 1
        if error is None:
            future.set_result(cloudpickle.loads(cloudpickle.dumps(call))())
        else:
            future.set_exception(error)
        return future


def run_selection(executor, examples=range(10), **options):
    arguments = (["a", "b"], [], examples, lambda prompt, example: prompt.instruction == "b", 20)
    return select_prompt(*arguments, executor=executor, num_threads=1, **options)


@pytest.mark.parametrize("call_index", [0, 5])
@pytest.mark.parametrize("error_class", [ValueError, RuntimeError, CancelledError, ConnectionError])
def test_job_that_the_executor_loses_is_retried(error_class, call_index):
    result = run_selection(FaultyExecutor(lambda index: error_class() if index == call_index else None))
    assert result.best.instruction == "b"
    assert not result.failures


def test_executor_that_fails_every_job_ends_the_run():
    with pytest.raises(ServiceError, match="the executor raised ModuleNotFoundError"):
        run_selection(FaultyExecutor(lambda index: ModuleNotFoundError("grading")), outage_seconds=0.01)


def test_executor_that_was_shut_down_ends_the_run_at_once():
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(ServiceError, match=r"refused.*after shutdown"):
        run_selection(executor, outage_seconds=None)


def test_example_that_cannot_be_pickled_is_an_input_error():
    with pytest.raises(InputError, match=r"Cannot pickle.*lock"):
        run_selection(FaultyExecutor(lambda index: None), examples=[1, 2, 3, threading.Lock()])
