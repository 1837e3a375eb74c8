#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=recipes/pypi.sh
source "$RECIPE_DIR/pypi.sh"

# It has no sdist. The wheels for all CPUs have the same Python code.
platform=--platform=manylinux_2_28_x86_64
download torchaudio "$WHEEL_SHA256" "$platform" --only-binary :all:
"$PYTHON" -m pip install --no-deps --no-compile "$platform" --target "$SP_DIR" .download/*.whl

metadata=$SP_DIR/torchaudio-$PKG_VERSION.dist-info
rm "$SP_DIR"/torchaudio/lib/*.so "$metadata/direct_url.json"
sed -i '/\.so,/d; /direct_url/d' "$metadata/RECORD"
# Only those operators need PyTorch 2.11, and pip would try to replace an earlier one.
sed -i 's/^Requires-Dist: torch>=.*/Requires-Dist: torch/' "$metadata/METADATA"
sed -i 's/^Tag: .*/Tag: py3-none-any/' "$metadata/WHEEL"
cp "$metadata/licenses/LICENSE" .
