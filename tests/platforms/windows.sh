#!/usr/bin/env bash
# Builds FOLDER/python, which runs Python for Windows under Wine: windows.sh FOLDER
set -euo pipefail
tests/platforms/debian.sh wine wine64
mkdir -p "$1"
folder=$(realpath "$1")
version=3.11  # From 3.12 on, `platform.machine()` calls a function that Wine 8 lacks.

.venv-tools/bin/python tests/platforms/windows_python.py $version "$folder/root"
.venv-tools/bin/uv pip install --quiet --python .venv-tools --target "$folder/root/Lib/site-packages" --only-binary :all: \
  --python-platform x86_64-pc-windows-msvc --python-version $version -r pyproject.toml --group platforms
echo ../../../../src >"$folder/root/Lib/site-packages/patchfold.pth"

cat >"$folder/python" <<'END'
#!/usr/bin/env bash
set -o pipefail
here=$(dirname "$(realpath "$0")")
# Wine's own C runtime lacks functions that NumPy calls, so Microsoft's is used. Nothing needs .NET or a browser.
export WINEPREFIX="$here/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=d"
# Python does not start under Wine 8 if a standard stream is a file, so all three are pipes.
true | wine "$here/root/python.exe" "$@" 2>&1 | cat
END
chmod +x "$folder/python"
"$folder/python" -c 'import sys; print("Python", sys.version)'
