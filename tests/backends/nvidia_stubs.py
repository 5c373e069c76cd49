"""Lets a CUDA build of torch be imported without NVIDIA's math libraries, which take 3 GB and which no CPU calls."""

import re
import subprocess
from collections import defaultdict

_SYMBOL = re.compile(r" U ((?:cublas|cudnn|cufft|cuFile|cusparse|nccl|nvshmem)\w+)(?:@(\S+))?")
_LIBRARY = re.compile(r"\[(lib(?:cublas|cudnn|cufft|cufile|curand|cusparse|nccl|nvshmem)\S+)\]")


def link(folder, variables):
    """Each missing library becomes a link to one that has all their symbols, and whose every function aborts."""
    libraries = folder / "torch" / "lib"
    users = sorted(libraries.glob("libtorch*.so"))
    symbols = dict(_SYMBOL.findall(_output("nm", "--dynamic", "--undefined-only", *users)))
    versions = defaultdict(str)
    for name, version in symbols.items():
        versions[version] += f"{name};"
    del versions[""]
    (folder / "stubs.c").write_text("".join(f"void {name}(void) {{ __builtin_abort(); }}\n" for name in symbols))
    (folder / "stubs.map").write_text("".join(f"{version} {{ {names} }};\n" for version, names in versions.items()))
    options = ["-shared", "-fPIC", f"-Wl,--version-script={folder / 'stubs.map'}"]
    _output("gcc", *options, "-o", libraries / "stubs.so", folder / "stubs.c")
    for name in set(_LIBRARY.findall(_output("readelf", "--dynamic", *users))):
        if not (libraries / name).exists():
            (libraries / name).symlink_to("stubs.so")


def _output(*command):
    return subprocess.check_output(command, text=True)
