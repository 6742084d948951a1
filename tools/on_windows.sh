#!/usr/bin/env bash
# Runs Python for x86-64 Windows under Wine, with this checkout and the packages that its tests need.
# Usage: tools/on_windows.sh [Python's arguments]. It needs micromamba, and apt unless Wine is installed.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
home=$checkout/.venv-windows
requirements=$checkout/tests/other_machines/requirements.txt
version=3.12
export WINEPREFIX=$home/wine WINEDEBUG=-all

if ! command -v wine >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -qq --yes --no-install-recommends wine wine64
fi

if [ ! "$home/installed" -nt "$requirements" ]; then
  rm -rf "$home"
  micromamba create --yes --quiet --root-prefix "$home/mamba" --prefix "$home/python" --platform win-64 \
    --channel conda-forge "python=$version"
  rm "$home/python/DLLs/_wmi.pyd" # it crashes Wine 8, and the module `platform` can do without it
  # pip reads markers for the host, so it misses what pytest needs only on Windows.
  "${PYTHON:-python3}" -m pip install --quiet --no-compile --no-warn-conflicts --target "$home/packages" \
    --only-binary :all: --python-version $version --platform win_amd64 \
    --requirement "$requirements" colorama tzdata
  wine winecfg -v win10 &>/dev/null
  touch "$home/installed"
fi

export WINEPATH="Z:$home/python;Z:$home/python/Library/bin" PYTHONPATH="Z:$checkout;Z:$home/packages"
# Wine's C library is too thin for NumPy, so Microsoft's comes first. After a crash, its debugger would wait.
export WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"
unset PYTHONDONTWRITEBYTECODE
# Under Wine, Python fails to start unless its three streams are pipes.
: | wine "$home/python/python.exe" "$@" 2>&1 | cat
