"""The command. `__init__.py` describes the method."""

import argparse
import compileall
import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mutants
from mutants.fork_server import ForkServer
from mutants.line_map import LineMap
from mutants.operators import sample
from mutants.places import Places
from mutants.runner import Project

#: The test files for one process, while probing. An interruption loses only one such group.
FILES = 6


def saved(file, compute=None):
    """The JSON in `file`. If there is no such file, `compute()` is saved there first."""
    if not file.exists():
        save(file, compute())
    return json.loads(file.read_text())


def save(file, value):
    file.with_suffix(".new").write_text(json.dumps(value))
    file.with_suffix(".new").replace(file)


def copy_commit(commit, root):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    name = subprocess.check_output(["git", "rev-parse", "--short", commit], text=True).strip()
    archive = subprocess.check_output(["git", "archive", name])
    subprocess.run(["tar", "-x", "-C", root], input=archive, check=True)
    shutil.rmtree(root / "mutants")  # Or pytest would load that commit's plugin.
    (root / ".servers").symlink_to(Path(".servers").resolve())
    compileall.compile_dir(root / "src", quiet=1)
    return name


def extend_map(project, folder, maps, test_files, jobs):
    """Add the new and changed tests to the map in `maps`. Returns the names of all the tests."""
    layers = (saved(file) for file in sorted(maps.glob("*.json")))
    mapped = {test: entry[0] for layer in layers for test, entry in layer["tests"].items()}
    with project.probed() as probe, ThreadPoolExecutor(jobs) as pool:

        def probe_group(start):
            present, layer = probe(mapped, test_files[start : start + FILES])
            if layer["tests"]:
                save(maps / f"{time.time_ns()}.json", layer)
            return present

        def tests_of_group(start):
            return saved(folder / f"tests-{start}.json", lambda: probe_group(start))

        return set().union(*pool.map(tests_of_group, range(0, len(test_files), FILES)))


def tests_that_reach(project, chosen, folder, test_files, jobs):
    """Each test's duration, and the tests that reach each mutant, with their focus on it."""
    (maps := folder.parent / "map").mkdir(exist_ok=True)
    present = extend_map(project, folder, maps, test_files, jobs)
    line_map = LineMap([saved(file) for file in sorted(maps.glob("*.json"))], present)
    places = Places(project.root / "src" / project.package)

    def tests_of(mutant):
        focus = line_map.focus_on(mutant.path)
        return {test: focus[test] for test in line_map.tests_at(places.of(mutant))}

    return line_map.seconds, list(map(tests_of, chosen))


def judge(project, chosen, folder, test_files, budget, jobs=1):
    """Returns a verdict for each mutant: "killed", or why it survived."""
    project.seconds, reaching = saved(
        folder / "reaching.json",
        lambda: tests_that_reach(project, chosen, folder, test_files, jobs),
    )
    files = [folder / f"{number}.json" for number in range(len(chosen))]
    states = [saved(file, lambda: {"tried": [], "killer": None, "budget": 0}) for file in files]

    def untried(number):
        tried = set(states[number]["tried"])
        return {test: focus for test, focus in reaching[number].items() if test not in tried}

    def verdict(number):
        mutant, state = chosen[number], states[number]
        if not state["killer"] and state["budget"] < budget:
            pairs = zip(chosen, states, strict=True)
            killers = {theirs["killer"] for other, theirs in pairs if other.path == mutant.path}
            tests = project.choose(mutant, untried(number), budget - state["budget"], killers)
            tried, failure = project.find_killer(tests, mutant)
            killer, reason = failure or (None, None)
            state.update(tried=state["tried"] + tried, killer=killer, reason=reason, budget=budget)
            save(files[number], state)
            print(f"{number} {mutant.path}:{mutant.line} {killer or 'survived'}", flush=True)
        if state["killer"]:
            return "killed"
        if untried(number):
            return "out of time"
        return "all its tests pass" if reaching[number] else "no test reaches it"

    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(verdict, range(len(chosen))))


def describe(project, mutant):
    source = project.source(mutant)
    old = source[mutant.start : mutant.end].decode()
    line = source.splitlines()[mutant.line - 1].decode().strip()
    return f"    {line}\n    {' '.join(old.split())!r} -> {mutant.new!r}"


def main():
    parser = argparse.ArgumentParser(
        "mutants", description=mutants.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=210, help="the number of mutants")
    parser.add_argument("--budget", type=float, default=30, help="seconds of tests for a mutant")
    parser.add_argument("--jobs", type=int, default=4, help="pytest processes at a time")
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument("--folder", type=Path, default=Path("build/mutants"))
    options = parser.parse_args()

    folder = options.folder.resolve() / f"seed-{options.seed}-count-{options.count}"
    project = Project(folder / "project", "seawall", ForkServer(mutants.LIBRARIES))
    commit = saved(folder / "commit.json", lambda: copy_commit(options.commit, project.root))
    print(f"Commit {commit}, in {folder}. Delete that folder to start again.", flush=True)
    package = project.root / "src" / project.package
    chosen, lines = sample(package, mutants.TARGETS, options.seed, options.count)
    folders = [project.root / "tests" / name for name in mutants.TESTS]
    found = (file for each in folders for file in sorted(each.rglob("test_*.py")))
    test_files = [str(file.relative_to(project.root)) for file in found]
    verdicts = judge(project, chosen, folder, test_files, options.budget, options.jobs)

    survivors = [number for number, verdict in enumerate(verdicts) if verdict != "killed"]
    for number in sorted(survivors, key=chosen.__getitem__):
        mutant = chosen[number]
        print(f"\n{mutant.path}:{mutant.line} (mutant {number}): {verdicts[number]}")
        print(describe(project, mutant))
    print(f"\n{len(survivors)} of {len(chosen)} mutants survived. {lines} lines could be chosen.")


if __name__ == "__main__":
    main()
