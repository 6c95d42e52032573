#!/usr/bin/env bash
# Makes FOLDER/bin/python: a Python for AArch64 that runs under QEMU, with the lowest declared libraries.
#     scripts/emulate_arm.sh FOLDER PYTHON
# PYTHON is this machine's, and its pip fetches the wheels.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
python=$2

for tool in qemu-aarch64-static micromamba; do
    command -v $tool >/dev/null || { echo "Emulation needs $tool on the PATH." >&2; exit 1; }
done

version=3.11 # the lowest declared
micromamba create --yes --quiet --prefix "$folder/python" --channel conda-forge --platform linux-aarch64 \
    python=$version sysroot_linux-aarch64=2.28 libstdcxx

packages=$folder/python/lib/python$version/site-packages
install() {
    "$python" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: \
        --target "$packages" --python-version $version \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 "$@"
}
# transformers and Chronos need a newer tokenizers and hub than their own bounds, and no test here uses them.
lowest=$("$python" "$(dirname "$0")/lowest_versions.py" transformers chronos-forecasting)
# pip would choose PyTorch's own requirements for this machine, CUDA among them, so they are named here.
install --no-deps "$(grep '^torch==' <<<"$lowest")"
install --requirement <(grep -v '^torch==' <<<"$lowest") fsspec networkx sympy hypothesis pytest pytest-xdist
# Compiling what the tests import takes a minute under emulation, and far less here.
"$python" -m compileall -q -j 0 -x '/tests/|/_internal/|/torch/_inductor/' "$packages"/{torch,sympy,pandas,numpy} || true

# With -0 this script is `sys.executable`, so the processes that a test starts are emulated too.
mkdir -p "$folder/bin"
cat >"$folder/bin/python" <<SCRIPT
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -0 "$folder/bin/python" -L "$folder/python/aarch64-conda-linux-gnu/sysroot" \\
    -E PYTHONHOME="$folder/python" -E LD_LIBRARY_PATH="$folder/python/lib" "$folder/python/bin/python$version" "\$@"
SCRIPT
chmod +x "$folder/bin/python"
