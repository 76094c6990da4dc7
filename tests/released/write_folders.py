"""Writes each missing folder of `folders/`, and in `results/` what the same release reaches when it resumes it.

From the repository's root, with the release's commit in place of RELEASE:

    mkdir /tmp/release && git archive RELEASE | tar -x -C /tmp/release
    export PYTHONPATH=/tmp/release/src:tests
    unshare --map-root-user --uts sh -c 'hostname localhost && .venv/bin/python -m released.write_folders'

`unshare` gives it a neutral host name, which the folders record. What is stored is never written again:
for a new release or format, add a script under a new name to `scripts.py`.
"""

import shutil
import socket
import sys
from pathlib import Path

from safetensors.torch import save_file

import paceline
from released import scripts

HERE = Path(__file__).parent
RUN = Path("/tmp/run")


def write(name):
    folder, result = HERE / "folders" / name, HERE / "results" / f"{name}.safetensors"
    if result.exists():
        return
    RUN.mkdir()
    try:
        if folder.exists():
            shutil.copytree(folder, RUN, dirs_exist_ok=True)
        else:
            scripts.start(name, RUN, is_first=True)
            shutil.copytree(RUN, folder)
        result.parent.mkdir(exist_ok=True)
        save_file(scripts.start(name, RUN, is_first=False), result)
    finally:
        shutil.rmtree(RUN)


if __name__ == "__main__":
    if Path(paceline.__file__).is_relative_to(HERE.parents[1]):
        sys.exit("This is the working tree's Paceline. Put a release's src first in PYTHONPATH.")
    if socket.gethostname() != "localhost":
        sys.exit("The folders would hold this machine's name. Use the command in this file's docstring.")
    for name in scripts.SCRIPTS:
        write(name)
