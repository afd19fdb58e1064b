"""The page's ES modules. They are served as one, so a browser cannot notice a missing import."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import seawall.web.dashboard

ASSETS = Path(seawall.web.dashboard.__file__).with_name("assets")
SOURCES = {path: path.read_text("utf-8") for path in ASSETS.rglob("*.js")}


def imports(path):
    """Return the names that a module imports, by the module that they come from."""
    found = re.findall(r'^import \{([^}]*)\} from "([^"]+)";', SOURCES[path], re.MULTILINE)
    return {(path.parent / file).resolve(): re.findall(r"\w+", names) for names, file in found}


def exports(path):
    return set(re.findall(r"^export (?:async )?\w+ (\w+)", SOURCES[path], re.MULTILINE))


def test_every_import_is_exported_and_every_export_is_imported():
    imported = {
        (it, name) for path in SOURCES for it, names in imports(path).items() for name in names
    }
    assert imported == {(path, name) for path in SOURCES for name in exports(path)}


def test_the_imports_have_no_cycle():
    order = list(TopologicalSorter({path: imports(path) for path in SOURCES}).static_order())
    assert order[-1].name == "main.js"
