"""`RetryBudget`: limits retries and hedges to a share of all calls.

When a dependency is down, three attempts for each call would triple its load. Users prevent that by
giving one budget to their `Retry` and `Hedge` policies, as `budget=`. (A hedge is a second attempt
that starts while a slow first one still runs.) Those policies call `record_call` for each call, and
`try_spend` before each extra attempt. With the default of 20 percent, five calls earn one extra
attempt.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NoReturn, Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.durations import SECOND
from seawall.core.guard import Guard
from seawall.core.policy import Policy, PolicySettings
from seawall.core.settings import Integer, Number, setting
from seawall.core.shapes import Fn, Shape
from seawall.policies.budget.events import RetryBudgetExhausted
from seawall.policies.keywords import PolicyKeywords


@dataclass(frozen=True, kw_only=True, slots=True)
class RetryBudgetSettings(PolicySettings):
    """The settings of a `RetryBudget`."""

    percent_of_calls: float = setting(
        20.0, Number(0, 1000), "The extra attempts that every 100 calls earn."
    )
    min_per_second: float = setting(
        1.0, Number(0, 1e6), "The extra attempts earned per second when calls earn fewer."
    )
    max_burst: int = setting(
        20, Integer(1), "The most extra attempts that it can hold. A new budget is full."
    )


class RetryBudgetKeywords(PolicyKeywords, total=False):
    """The keyword arguments of `RetryBudget`, for type checkers."""

    percent_of_calls: float
    min_per_second: float
    max_burst: int


@dataclass(frozen=True, slots=True)
class RetryBudgetMetrics:
    """`available_attempts` is the current balance, and the other fields are totals."""

    available_attempts: int
    calls: int
    permitted_attempts: int
    denied_attempts: int


class RetryBudget(Policy[RetryBudgetSettings]):
    """Limits the extra attempts of every `Retry` and `Hedge` that has it as `budget=`.

    Each call earns a part of an attempt, and each retry or hedge spends a whole one. A first
    attempt is never denied.
    """

    __slots__ = ("_balance", "_calls", "_calls_at_update", "_denied", "_permitted", "_updated_at")

    kind = "retry_budget"
    settings_type = RetryBudgetSettings

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[RetryBudgetKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._calls = atomics.counter()
        # In hundredths of an attempt, so that whole percentages add up exactly.
        self._balance = 100.0 * self.current_settings.max_burst
        self._updated_at, self._calls_at_update = self.clock.now(), 0
        self._permitted = self._denied = 0

    @property
    def metrics(self) -> RetryBudgetMetrics:
        """The balance, and what was earned, spent and denied."""
        with self.lock:
            calls = atomics.count_of(self._calls)
            return RetryBudgetMetrics(
                available_attempts=int(self._balance_at(self.clock.now(), calls) // 100),
                calls=calls,
                permitted_attempts=self._permitted,
                denied_attempts=self._denied,
            )

    def record_call(self) -> None:
        """Count a call, unless a policy further out has counted it."""
        for scope in _CREDITED.get():
            if scope.budget is self:
                return
        next(self._calls)

    def try_spend(self, spender: str) -> bool:
        """Take one extra attempt for the policy named `spender`. Returns false if none is left."""
        with self.lock:
            now, calls = self.clock.now(), atomics.count_of(self._calls)
            self._balance = self._balance_at(now, calls)
            self._updated_at, self._calls_at_update = now, calls
            if self._balance >= 100:
                self._balance -= 100
                self._permitted += 1
                return True
            self._denied += 1
        self.emit(RetryBudgetExhausted, spender)
        return False

    def refund(self) -> None:
        """Return an attempt to the budget, because it was taken and then not made."""
        with self.lock:
            self._balance += 100
            self._permitted -= 1

    def _balance_at(self, now: int, calls: int) -> float:
        settings = self.current_settings
        by_calls = (calls - self._calls_at_update) * settings.percent_of_calls
        by_time = (now - self._updated_at) * settings.min_per_second * 100 / SECOND
        return min(self._balance + max(by_calls, by_time), 100.0 * settings.max_burst)

    def check_function(self, fn: Fn, shape: Shape) -> NoReturn:
        self.build_link(shape, ())

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> NoReturn:
        raise TypeError(
            f"{self.title} guards no call by itself. Give it to a Retry or a Hedge as budget=."
        )


class CreditScope:
    """A block in which retries and hedges do not count a call toward `budget` again.

    A retry around a hedge would otherwise earn twice for each call, and once more for each retry. A
    task that starts inside the block inherits the scope and may outlive it, so leaving the block
    disables the scope.
    """

    __slots__ = ("budget",)

    def __init__(self, budget: RetryBudget | None) -> None:
        self.budget = budget

    def __enter__(self) -> None:
        if self.budget is not None:
            _CREDITED.set((*[each for each in _CREDITED.get() if each.budget is not None], self))

    def __exit__(self, *details: object) -> None:
        self.budget = None


_CREDITED: ContextVar[tuple[CreditScope, ...]] = ContextVar("seawall.credited", default=())
