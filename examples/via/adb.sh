#!/bin/sh
# A --via command for an Android device. ANDROID_SERIAL chooses among several.
#     tensorkiln bench model.onnx --target aarch64-android --via examples/via/adb.sh
set -eu

# A new name each time, since several runners may be alive at once. It needs no quoting.
runner=/data/local/tmp/tensorkiln-$(od -An -N8 -tx1 /dev/urandom | tr -d ' \n')
adb push "$1" "$runner" >&2
# -T asks for no terminal, which would alter the bytes.
exec adb shell -T "chmod 700 $runner && $runner; status=\$?; rm $runner; exit \$status"
