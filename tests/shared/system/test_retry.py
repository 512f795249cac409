import errno

from hypothesis import given
from hypothesis import strategies as st

from modelyard.errors import OperatorError, SubmissionError, TransientError
from modelyard.system import retry

BUSY = TransientError("hub_busy", "429")


def test_delays_double_within_their_jitter():
    assert [retry.decide(BUSY, attempt, 9, 4, 0.5).delay for attempt in (1, 2, 3)] == [4, 8, 16]
    assert [retry.decide(BUSY, 1, 9, 4, jitter).delay for jitter in (0, 1)] == [3, 5]


def test_the_other_sides_retry_after_is_honoured():
    error = TransientError("hub_busy", "429")
    error.retry_after = 90
    assert retry.decide(error, 1, 5, 1, 0).delay == 90


@given(st.integers(1, 10**6), st.sampled_from([BUSY, SubmissionError("no", "no")]))
def test_a_stage_that_never_gives_up_is_retried_within_a_bound(attempt, error):
    assert retry.decide(error, attempt, None, 5, 1).delay <= 1.25 * retry.MAX_DELAY


def test_a_full_disk_is_the_operators_fault():
    error = retry.as_modelyard_error(ExceptionGroup("", [OSError(errno.ENOSPC, "No space left on device")]))
    assert isinstance(error, OperatorError)
    assert retry.decide(error, 99, 5, 1, 0) == retry.Pause(error)
