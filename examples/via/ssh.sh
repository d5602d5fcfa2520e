#!/bin/sh
# A --via command for a machine that ssh reaches with no prompt:
#     tensorkiln bench model.onnx --target aarch64-linux --via 'examples/via/ssh.sh user@board'
# All arguments but the last, which is the runner, go to ssh.
set -eu

for runner; do :; done
left=$#
for word; do
    shift
    [ $((left -= 1)) -eq 0 ] || set -- "$@" "$word"
done

# A new name each time, since several runners may be alive at once. It needs no quoting.
folder=/tmp/tensorkiln-$(od -An -N8 -tx1 /dev/urandom | tr -d ' \n')
ssh -T -o BatchMode=yes "$@" "mkdir -m 700 $folder && cat > $folder/runner && chmod +x $folder/runner" < "$runner" >&2
exec ssh -T -o BatchMode=yes "$@" "$folder/runner; status=\$?; rm -r $folder; exit \$status"
