"""Says which tests run a statement, from what the probes recorded on this commit or earlier ones.

Each run of the probes adds a *layer*: the addresses of that commit's statements, and for each test
that was new or changed its fingerprint, its duration and the statements that it ran.

An old layer can only leave out a test, so it can cause a false survivor but never a false kill.
"""

from collections import Counter, defaultdict


def _wider_and_wider(address):
    """The address, and then its function, its file and its folders."""
    path = address[0]
    yield from (tuple(address[:length]) for length in range(len(address), 0, -1))
    while path := path.rpartition("/")[0]:
        yield (path,)


class LineMap:
    """The layers, oldest first, as far as they are about the tests in `present`."""

    def __init__(self, layers, present):
        self.seconds, self._layers = {}, []
        self._by_file = defaultdict(lambda: defaultdict(list))
        for layer in reversed(layers):
            numbers, tests = defaultdict(list), defaultdict(list)
            for number, address in enumerate(layer["addresses"]):
                for place in _wider_and_wider(address):
                    numbers[place].append(number)
            for test, (_, seconds, reached) in layer["tests"].items():
                if test in present and test not in self.seconds:
                    self.seconds[test] = seconds
                    for number in reached:
                        tests[number].append(test)
            self._layers.append((numbers, tests))
            for number, theirs in tests.items():
                path, *place = layer["addresses"][number]
                self._by_file[path][tuple(place)] += theirs

    def focus_on(self, path):
        """From 0 to 1 for each test: how much it runs of this file that few other tests run."""
        scores = Counter()
        for tests in self._by_file[path].values():
            scores.update(dict.fromkeys(tests, 1 / len(tests)))
        most = max(scores.values(), default=1)
        return Counter({test: round((score / most) ** 0.5, 2) for test, score in scores.items()})

    def tests_at(self, addresses):
        """The tests that run any of these statements, or the code around one that is newer."""
        found = set()
        for numbers, tests in self._layers:
            for address in addresses:
                known = next((each for each in _wider_and_wider(address) if each in numbers), None)
                found.update(*(tests[number] for number in numbers.get(known, ())))
        return sorted(found)
