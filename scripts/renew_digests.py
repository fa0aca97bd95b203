"""Declare that the fused kernels match the Python as it is now. Then run tests/fused."""

import json
import pkgutil

from per_dqn.fused import digests


def main() -> None:
    renewed: dict[str, dict[str, str | None]] = {}
    for key, functions in digests.KNOWN.items():
        owner = pkgutil.resolve_name(key)
        renewed[key] = {name: digests.digest(getattr(owner, name)) for name in functions}
        for name, known in functions.items():
            if renewed[key][name] != known:
                print(f"renewed {key}.{name}")
    digests.FILE.write_text(json.dumps(renewed, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
