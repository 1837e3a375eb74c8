#!/bin/sh
# Usage: SSH_OPTION... -- HOST WORD...
# mpirun's line for its daemon fails in fish, in tcsh and under `set -u`. So sh gets it as input.

# mpirun asks this first, to know in which language to write.
# shellcheck disable=SC2016
[ "$2" != 'echo $SHELL' ] || exec echo /bin/bash

options=
while [ "$1" != -- ]; do
  options="$options $1"
  shift
done
host=$2
shift 2
# The daemon prints nothing to stdout, and a shell's greeting is no part of the job's output.
# shellcheck disable=SC2086,SC2087 # They are several words, and the line is meant to be filled in.
exec ssh $options -- "$host" /bin/sh >/dev/null <<END
$*
END
