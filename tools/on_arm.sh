#!/usr/bin/env bash
# Runs Python for 64-bit Arm Linux under QEMU, with this checkout and the packages that its tests need.
# Usage: tools/on_arm.sh [Python's arguments]. The host must be Debian or Ubuntu, for its packages.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
home=$checkout/.venv-arm
requirements=$checkout/tests/other_machines/requirements.txt

if ! command -v qemu-aarch64-static >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -qq --yes --no-install-recommends qemu-user-static
fi

if [ ! "$home/installed" -nt "$requirements" ]; then
  rm -rf "$home"
  mkdir -p "$home/apt/lists/partial" "$home/apt/archives/partial"
  touch "$home/apt/status"
  # With a state of its own, apt fetches everything that Python needs, and the host learns nothing of arm64.
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::Cache=$home/apt"
    -o "Dir::State::Lists=$home/apt/lists" -o "Dir::State::status=$home/apt/status")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6 libgomp1
  for package in "$home"/apt/archives/*.deb; do dpkg --extract "$package" "$home/root"; done
  version=$(readlink "$home/root/usr/bin/python3")
  "${PYTHON:-python3}" -m pip install --quiet --no-compile --no-warn-conflicts --target "$home/packages" \
    --only-binary :all: --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --requirement "$requirements"
  touch "$home/installed"
fi

# LLVM would read the host's processor from /proc/cpuinfo. This one is in Graviton 2 and Ampere Altra.
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+fp-armv8,+lse
export PYTHONHOME=$home/root/usr PYTHONPATH=$checkout:$home/packages
unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE
# `-0` makes this script `sys.executable`, so that a test's new processes are emulated too.
exec qemu-aarch64-static -cpu neoverse-n1 -L "$home/root" -0 "$checkout/tools/on_arm.sh" \
  "$home/root/usr/bin/python3" "$@"
