"""How much of the suite runs. Most of its time is compiling, so by default it samples what repeats."""

import os
from collections import Counter, defaultdict

SCALE = float(os.environ.get("PATCHFOLD_TEST_SCALE", 1))
LONG = SCALE > 1


def scaled(count):
    return max(1, round(count * SCALE))


def left_out(items):
    """Of pytest's items, those marked `slow`, and those marked `sampled` that the sample does not need."""
    slow = {item for item in items if item.get_closest_marker("slow")}
    tests = defaultdict(dict)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            tests[item.function][item] = _traits(item.callspec.params, marker.kwargs.get("each"))
    return slow.union(*(set(cases) - set(covering(cases)) for cases in tests.values()))


def _traits(params, each):
    """A case shows each of its values; and if a parameter is named by ``each``, each beside that one's."""
    values = {(name, repr(value)) for name, value in params.items()}
    return values | {(value, repr(params[each])) for value in values if each}


def covering(traits):
    """A few keys of ``traits`` that have all its traits between them, and share them out evenly."""
    shown, kept = Counter(), []
    wanted = set().union(*traits.values())
    while missing := wanted - set(shown):
        kept.append(
            max(
                traits,
                key=lambda case: (len(traits[case] & missing), -sum(map(shown.__getitem__, traits[case]))),
            )
        )
        shown.update(traits[kept[-1]])
    return kept
