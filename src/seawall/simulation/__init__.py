"""What-if runs of real policies on a virtual clock."""

__all__: list[str] = []
