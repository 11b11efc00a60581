#!/usr/bin/env bash
# Builds FOLDER/python, which runs Debian's Python for AArch64 under QEMU: arm.sh FOLDER
set -euo pipefail
tests/platforms/debian.sh qemu-user-static
mkdir -p "$1"/apt/{lists,archives}/partial
folder=$(realpath "$1")

# With a state of its own, apt fetches arm64's packages and leaves the machine's alone.
touch "$folder/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt")
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6 >/dev/null
for package in "$folder"/apt/archives/*.deb; do
  dpkg --extract "$package" "$folder/root"
done
rm -r "$folder/apt"
# From Debian 13 on, the loader is only in /usr/lib.
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

cat >"$folder/python" <<'END'
#!/bin/sh
# Python takes this script for its executable, so the processes that it starts are emulated too.
here=$(dirname "$(realpath "$0")")
export PYTHONHOME="$here/root/usr" PYTHONPATH="$here/../src:$here/packages${PYTHONPATH:+:$PYTHONPATH}"
exec qemu-aarch64-static -cpu neoverse-n1 -L "$here/root" -0 "$here/python" "$here/root/usr/bin/python3" -s "$@"
END
chmod +x "$folder/python"

version=$("$folder/python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
.venv-tools/bin/uv pip install --quiet --python .venv-tools --target "$folder/packages" --only-binary :all: \
  --python-platform aarch64-manylinux_2_28 --python-version "$version" -r pyproject.toml --group platforms
