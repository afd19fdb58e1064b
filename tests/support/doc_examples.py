"""Runs the examples of a page of the docs."""

import re
import subprocess
import sys

FENCE = re.compile(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def assert_examples_run(text, folder):
    program = []
    for language, name, code in FENCE.findall(text):
        if name:
            (folder / name).write_text(code, "utf-8")
            if language == "python":
                program.append(f"import {name.removesuffix('.py')}\n")
        elif language == "python":
            program.append(code)
    (folder / "examples_of_page.py").write_text("\n".join(program), "utf-8")

    run = subprocess.run(
        [sys.executable, "examples_of_page.py"], cwd=folder, capture_output=True, text=True
    )

    assert run.returncode == 0, run.stderr
