"""The events of hedges, budgets and the other overload controls."""

__all__: list[str] = []
