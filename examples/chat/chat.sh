#!/usr/bin/env bash
# Talks to the result of sft.sh: that of the CPU variant with CPU=1, or if there is no other. Flags go to `chat`.
run=out/chat
[[ ${CPU:-} != 1 && -d $run ]] || run=out/cpu/chat
exec "${PYTHON:-python}" -m lightrft_like chat "$run" "$@"
