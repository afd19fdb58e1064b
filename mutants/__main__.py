"""The command. `__init__.py` describes the method."""

import argparse
import compileall
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mutants
from mutants.operators import sample
from mutants.runner import Project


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
    (root / ".servers").symlink_to(Path(".servers").resolve())
    compileall.compile_dir(root / "src", quiet=1)
    return name


def judge(project, chosen, folder, pytest_arguments, budget, jobs=1):
    """Returns a verdict for each mutant: "killed", or why it survived."""
    probed = saved(folder / "probes.json", lambda: project.probe(chosen, pytest_arguments))
    project.seconds, reaching = probed
    # Whether each test that has killed a mutant passes without one.
    controls = saved(folder / "controls.json", dict)
    files = [folder / f"{number}.json" for number in range(len(chosen))]
    states = [saved(file, lambda: {"passed": [], "killer": None, "budget": 0}) for file in files]

    def untried(number):
        passed = set(states[number]["passed"])
        return [test for test in reaching[number] if test not in passed and controls.get(test, 1)]

    def attempt(number):
        mutant, state = chosen[number], states[number]
        if state["killer"] and not controls.get(state["killer"], True):
            state.update(killer=None, budget=0)
        if not state["killer"] and state["budget"] < budget:
            pairs = zip(chosen, states, strict=True)
            killers = {theirs["killer"] for other, theirs in pairs if other.path == mutant.path}
            tests = project.choose(mutant, untried(number), budget - state["budget"], killers)
            passed, killer = project.run(tests, mutant)
            state.update(passed=state["passed"] + passed, killer=killer, budget=budget)
            save(files[number], state)
            print(f"{number} {mutant.path}:{mutant.line} {killer or 'survived'}", flush=True)

    while True:
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(attempt, range(len(chosen))))
        unchecked = sorted({state["killer"] for state in states} - {None, *controls})
        if not unchecked:
            break
        passed, _ = project.run(unchecked)
        controls.update({test: test in passed for test in unchecked})
        save(folder / "controls.json", controls)

    def verdict(number):
        if states[number]["killer"]:
            return "killed"
        if untried(number):
            return "out of time"
        return "all its tests pass" if reaching[number] else "no test reaches it"

    return [verdict(number) for number in range(len(chosen))]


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
    parser.add_argument("--count", type=int, default=200, help="the number of mutants")
    parser.add_argument("--budget", type=float, default=30, help="seconds of tests for a mutant")
    parser.add_argument("--jobs", type=int, default=4, help="pytest processes at a time")
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument("--folder", type=Path, default=Path("build/mutants"))
    options = parser.parse_args()

    folder = options.folder.resolve() / f"seed-{options.seed}-count-{options.count}"
    project = Project(folder / "project", "seawall")
    commit = saved(folder / "commit.json", lambda: copy_commit(options.commit, project.root))
    print(f"Commit {commit}, in {folder}. Delete that folder to start again.", flush=True)
    package = project.root / "src" / project.package
    chosen, lines = sample(package, mutants.TARGETS, options.seed, options.count)
    arguments = [f"-n{options.jobs}", "--dist=worksteal", *(f"tests/{t}" for t in mutants.TESTS)]
    verdicts = judge(project, chosen, folder, arguments, options.budget, options.jobs)

    survivors = [number for number, verdict in enumerate(verdicts) if verdict != "killed"]
    for number in sorted(survivors, key=chosen.__getitem__):
        mutant = chosen[number]
        print(f"\n{mutant.path}:{mutant.line} (mutant {number}): {verdicts[number]}")
        print(describe(project, mutant))
    print(f"\n{len(survivors)} of {len(chosen)} mutants survived. {lines} lines could be chosen.")


if __name__ == "__main__":
    main()
