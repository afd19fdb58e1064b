"""Converts the arguments and results of jobs and workflows to JSON and back, by their annotations.

So a task can take a dataclass or a `datetime`, although the database holds only JSON. Start reading
at `converter.py`. pydantic does the conversion, and is imported only if an annotation needs it.
"""

from seawall.work.conversion.arguments import ArgumentConverter
from seawall.work.conversion.converter import UNTYPED, Converter

__all__ = ["UNTYPED", "ArgumentConverter", "Converter"]
