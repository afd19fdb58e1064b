"""Converts arguments, inputs and results to plain JSON and back, by their annotations."""

from seawall.work.conversion.arguments import ArgumentConverter
from seawall.work.conversion.converter import UNTYPED, Converter

__all__ = ["UNTYPED", "ArgumentConverter", "Converter"]
