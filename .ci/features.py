"""Checks that each package of the workspace builds with no feature, each one alone, and all."""

import json
import subprocess
from itertools import combinations


def main() -> None:
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"])
    for package in json.loads(metadata)["packages"]:
        features = sorted(set(package["features"]) - {"default"})
        for count in sorted({0, 1, len(features)}):
            for chosen in combinations(features, count):
                print(f"{package['name']} [{', '.join(chosen)}]", flush=True)
                check = ["cargo", "clippy", "--quiet", "--locked", "--package", package["name"]]
                check += ["--no-default-features", "--features", ",".join(chosen)]
                subprocess.run([*check, "--", "-D", "warnings"], check=True)


if __name__ == "__main__":
    main()
