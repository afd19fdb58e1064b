"""Recognizes objects of other libraries by class name, without importing those libraries.

Code that treats a library's objects specially, such as SQLAlchemy's sessions, uses this. The
library then stays optional, and importing seawall stays fast.
"""

# Values of these types cannot hold a file, a session or a connection.
SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})


def class_names(cls: type) -> tuple[str, ...]:
    """Return "package.Class" for `cls` and each of its bases, nearest first.

    Submodules are left out, because libraries move classes between them. For example,
    `sqlalchemy.orm.session.Session` is "sqlalchemy.Session".
    """
    return tuple(f"{str(it.__module__).partition('.')[0]}.{it.__name__}" for it in cls.__mro__)
