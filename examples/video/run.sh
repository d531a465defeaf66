#!/usr/bin/env bash
# GRPO on questions about videos. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" train video/grpo "$@"
