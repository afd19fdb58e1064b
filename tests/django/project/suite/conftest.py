import pytest


def pytest_generate_tests(metafunc):
    # As marks, because pytest-django orders the tests by them.
    if "database" in metafunc.fixturenames:
        styles = {"transaction": False, "commits": True}
        marks = {name: pytest.mark.django_db(transaction=on) for name, on in styles.items()}
        metafunc.parametrize("database", [pytest.param(name, marks=marks[name]) for name in marks])
