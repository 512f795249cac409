"""Finds the largest number, up to a limit, that fits; or 0. It takes two tries if the guess is right."""

from collections.abc import Awaitable, Callable, Generator


def _search(limit: int, guess: int) -> Generator[int, bool, int]:
    """Yields each number to try, and is sent whether it fits."""
    guess, step = max(0, min(guess, limit)), 1
    if guess == 0 or (yield guess):
        low = guess
        while low + step <= limit and (yield low + step):
            low, step = low + step, 2 * step
        high = min(low + step, limit + 1)
    else:
        high = guess
        while high - step > 0 and not (yield high - step):
            high, step = high - step, 2 * step
        low = max(high - step, 0)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if (yield middle) else (low, middle)
    return low


def largest_fitting(limit: int, fits: Callable[[int], bool], guess: int = 0) -> int:
    search = _search(limit, guess)
    try:
        number = next(search)
        while True:
            number = search.send(fits(number))
    except StopIteration as end:
        return int(end.value)


async def largest_fitting_async(limit: int, fits: Callable[[int], Awaitable[bool]], guess: int = 0) -> int:
    search = _search(limit, guess)
    try:
        number = next(search)
        while True:
            number = search.send(await fits(number))
    except StopIteration as end:
        return int(end.value)
