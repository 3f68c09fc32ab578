"""Reads Cargo's JSON messages, and prints the executables that run on verbs, each after its suite."""

import json
import sys
from pathlib import Path

SUITES = {
    "src/bin/xferguard/main.rs": "command",
    "tests/faults/main.rs": "faults",
    "tests/gpu/main.rs": "gpu",
    "tests/it/main.rs": "kv",
    "nixl/src/lib.rs": "nixl",
    "nixl/tests/it/main.rs": "nixl",
    "ucx/src/lib.rs": "ucx",
    "ucx/tests/it/main.rs": "ucx",
}

for message in map(json.loads, sys.stdin):
    if message.get("executable"):
        source = Path(message["target"]["src_path"]).resolve()
        suite = SUITES.get(str(source.relative_to(Path.cwd())))
        if suite and message["profile"]["test"] != (suite == "command"):
            print(suite, message["executable"])
