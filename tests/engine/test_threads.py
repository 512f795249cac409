import pytest

from modelyard_engine.generation.threads import threads_for


@pytest.mark.parametrize(
    ("most", "cores", "used_by_others", "threads"),
    [(2, 2, 0.2, 2), (2, 2, 0.7, 1), (2, 2, 2, 1), (8, 16, 5, 8), (8, 16, 13, 3), (1, 16, 0, 1)],
)
def test_the_model_takes_the_free_cores_but_one_at_least_and_never_more_than_torch_would(
    most, cores, used_by_others, threads
):
    assert threads_for(most, cores, used_by_others) == threads
