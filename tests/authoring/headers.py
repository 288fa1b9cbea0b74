"""What the C headers declare."""

import re
from pathlib import Path

import devicehub


def _source():
    headers = sorted(Path(devicehub.get_include()).rglob("*.h"), reverse=True)
    return re.sub(r"/\*.*?\*/", "", "".join(file.read_text() for file in headers), flags=re.S)


def _member(declaration):
    """Its name, and whether it is a function."""
    if function := re.search(r"\(\*(\w+)\)", declaration):
        return function[1], True
    return re.search(r"(\w+)(\[\w+\])?\s*$", declaration)[1], False


def structs():
    """For each struct, its members in order, each with whether it is a function."""
    return {
        name: dict(_member(each) for each in body.split(";") if re.search(r"\w", each))
        for name, body in re.findall(r"struct (\w+) \{(.*?)\n\}", _source(), re.S)
    }


def constants():
    return list(dict.fromkeys(re.findall(r"\bDH_\w+", _source())))
