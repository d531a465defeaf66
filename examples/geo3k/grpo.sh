#!/usr/bin/env bash
# GRPO on Geometry3K. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" train geo3k/grpo "$@"
