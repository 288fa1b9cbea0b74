"""A compiler launcher for CMake, under which builds in different places share ccache's objects.

Installers unpack the source, and sometimes torch, into a new folder each time.
"""

import os
import sys
from pathlib import Path

command = sys.argv[1:]
for include in [word for word in command if word.endswith("/torch/include")]:
    link = Path(f"torch-{os.getpid()}")
    link.symlink_to(Path(include).parent)
    # Other jobs of this build put the same link in place.
    os.replace(link, "torch")
    command = [word.replace(include, "torch/include") for word in command]
source = Path.cwd().parents[1]
# Unity builds include the sources by their whole paths, which __FILE__ would then hold.
command.append(f"-fmacro-prefix-map={source}=.")
os.environ.update(CCACHE_BASEDIR=str(source), CCACHE_NOHASHDIR="1")
os.execvp("ccache", ["ccache", *command])
