#!/bin/sh
# A --via command that runs an Android library in qemu, with Debian's glibc standing in for bionic.
#     tensorkiln verify model.onnx --target aarch64-android --via 'examples/via/qemu-android.sh aarch64'
set -eu

case $1 in
aarch64) qemu=qemu-aarch64 glibc=/usr/aarch64-linux-gnu/lib loader=ld-linux-aarch64.so.1 linker=linker64 ;;
armv7) qemu=qemu-arm glibc=/usr/arm-linux-gnueabi/lib loader=ld-linux.so.3 linker=linker ;;
x86_64) qemu=qemu-x86_64 glibc=/usr/lib/x86_64-linux-gnu loader=ld-linux-x86-64.so.2 linker=linker64 ;;
*) echo "name the architecture: aarch64, armv7 or x86_64" >&2 && exit 2 ;;
esac
[ -e "$glibc/$loader" ] || { echo "there is no glibc for $1 in $glibc" >&2 && exit 2; }

# Android's names for the loader and the libraries. They go beside the runner, and are removed with it.
root=$(mktemp -d "$2-root-XXXXXX")
mkdir -p "$root/system/bin"
ln -s "$glibc/$loader" "$root/system/bin/$linker"
ln -s "$glibc/libc.so.6" "$root/libc.so"
ln -s "$glibc/libm.so.6" "$root/libm.so"
ln -s "$glibc/libdl.so.2" "$root/libdl.so"
exec "$qemu" -L "$root" -E "LD_LIBRARY_PATH=$root:$glibc" "$2"
