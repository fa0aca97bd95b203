#!/usr/bin/env bash
# Runs tests on an emulated aarch64, from x86-64 Linux:
#   scripts/test_on_arm.sh FOLDER [PYTEST ARGUMENT...]
# FOLDER keeps the ARM Python between calls. It needs micromamba, uv, and Debian's qemu-user and
# libc6-arm64-cross.
set -euo pipefail
folder="$(realpath -m "${1:?name a folder for the ARM Python}")"
shift
cd "$(dirname "$0")/.."
site="$folder/lib/python3.11/site-packages"

if [ ! -e "$folder/bin/emulated" ]; then
    micromamba create -y -q -p "$folder" --platform linux-aarch64 -c conda-forge --no-pyc python=3.11
    # The last torch whose aarch64 wheel does without CUDA. Here it is only the reference.
    uv pip install -q --target "$site" --python-platform aarch64-manylinux_2_28 \
        --python-version 3.11 --override <(echo torch==2.10.0) -r pyproject.toml \
        pytest hypothesis joblib minatar ale-py opencv-python-headless
    # Under this name Python can start itself again, with no binfmt handler in the kernel.
    cat > "$folder/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "\$0" "$folder/bin/python3.11" "\$@"
END
    chmod +x "$folder/bin/emulated"
fi

# Numba would read the host's /proc/cpuinfo.
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon XDG_CACHE_HOME="$folder/kernels"
[ $# -gt 0 ] || set -- tests/fused -k "not other_processors"
exec "$folder/bin/emulated" -m pytest -p no:cacheprovider "$@"
