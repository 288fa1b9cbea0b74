"""``devicehub new``: a working plugin package, copied from ``templates`` under another name."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from devicehub import registry
from devicehub._core import activation
from devicehub.plugin import ActivationError

TEMPLATES = Path(__file__).with_name("templates")
#: The device's name in the templates, which are valid code as they stand.
PLACEHOLDER = "mydevice"


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("new", help="write a working plugin package in ./NAME")
    parser.add_argument("name", metavar="NAME", help="the device's name, as in torch.device(NAME)")
    parser.add_argument("--lang", choices=("python", "c"), default="python")
    parser.set_defaults(main=_new)


def _new(args: argparse.Namespace) -> int:
    name = args.name
    activation.check_name(name)
    if name in registry.installed():
        raise ActivationError(f"A plugin named {name!r} is installed: choose another name.")
    activation.check_name_is_free(name, activation.import_torch())
    try:
        _write(Path(name), args.lang)
    except FileExistsError:
        print(f"devicehub: ./{name} exists: move it, or choose another name.", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"devicehub: Cannot write ./{name}: {error.strerror}.", file=sys.stderr)
        return 2
    print(f"Wrote ./{name}. Next:\n\n    pip install ./{name}\n    devicehub test -d {name}")
    return 0


def _write(folder: Path, language: str) -> None:
    folder.mkdir()
    try:
        for root in (TEMPLATES / "common", TEMPLATES / language):
            for template in root.rglob("*"):
                path = template.relative_to(root)
                if template.is_file() and "__pycache__" not in path.parts:
                    # Packaging tools leave hidden files out, hence "dot-".
                    file = folder / str(path).replace("dot-", ".").replace(PLACEHOLDER, folder.name)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(template.read_text().replace(PLACEHOLDER, folder.name))
    except BaseException:
        shutil.rmtree(folder)
        raise
